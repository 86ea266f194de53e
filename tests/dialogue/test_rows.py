"""Rows are grouped by patient and visit, or the reader stops; and the forms that logs take."""

import io
import json
import sys

import openpyxl
import pandas as pd
import pytest

from mgt import InputError, Message, as_dialogue, read_dialogues
from mgt.records import Label, Span

SAID = [("医生", "发烧吗？"), ("患者", "没有"), ("医生", "发烧吗？"), ("患者", "39")]
FIRST = (Message("doctor", "发烧吗？"), Message("patient", "没有"))
SECOND = (Message("doctor", "发烧吗？"), Message("patient", "39"))


def table(**columns):
    return pd.DataFrame(columns | {"角色": [s[0] for s in SAID], "内容": [s[1] for s in SAID]})


def lines(*values):
    return "\n".join(map(json.dumps, values))


@pytest.fixture(params=["csv", "jsonl", "json", "xlsx", "parquet"])
def saved(request, tmp_path):
    def read(frame, **options):
        path = tmp_path / f"a.{request.param}"
        if request.param.startswith("json"):
            frame.to_json(path, orient="records", lines=request.param == "jsonl")
        else:
            getattr(frame, f"to_{request.param.replace('xlsx', 'excel')}")(path, index=False)
        return [(d.id, d.messages) for d in read_dialogues(path, **options)]

    return read


def test_usual_id_columns_part_the_patients(saved):
    for name in ("就诊号", "visit", "问诊编号", "patient_id", "id", "Dialogue ID"):
        assert saved(table(**{name: [7, 7, 8, 8]})) == [("7", FIRST), ("8", SECOND)]


@pytest.mark.parametrize(
    "columns",
    [{"床位": list("AABB")}, {"序号": [1, 2, 1, 2]}, {"床位": ["A", None, "B", None]}],
    ids=["blocks", "a count that restarts", "first rows only"],
)
def test_a_column_that_may_be_an_id_stops_the_reader(saved, columns):
    (name,) = columns
    with pytest.raises(InputError, match=f"--column dialogue_id={name} .*dialogue_id=none"):
        saved(table(**columns))
    assert saved(table(**columns), columns={"dialogue_id": "none"}) == [("a", FIRST + SECOND)]
    if name == "床位":
        parted = saved(table(**columns), columns={"dialogue_id": name})
        assert parted == [("A", FIRST), ("B", SECOND)]


def test_two_patients_with_one_visit_number(saved):
    frame = table(patient_id=list("AABB"), visit=[1] * 4)
    with pytest.raises(InputError, match=r"dialogue_id=visit\+patient_id"):
        saved(frame)
    parted = saved(frame, columns={"dialogue_id": "patient_id+visit"})
    assert parted == [("A/1", FIRST), ("B/1", SECOND)]


def test_columns_that_describe_messages_are_named_and_change_nothing(saved, caplog):
    frame = table(序号=[1, 2, 3, 4], 时间=["9:00", "9:00", "9:01", "9:01"], 昵称=list("甲乙甲乙"))
    assert saved(frame.assign(value=list("wxyz"), **{"from": "app"})) == [("a", FIRST + SECOND)]
    assert "columns not read: value, from, 序号, 时间, 昵称" in caplog.text


def test_columns_of_any_name(saved):
    frame = table().set_axis(["谁", "说了"], axis=1)
    with pytest.raises(InputError, match="--column"):
        saved(frame)
    assert saved(frame, columns={"speaker": "谁", "text": "说了"}) == [("a", FIRST + SECOND)]


def test_in_python_two_ids_are_never_one_dialogue():
    frame = table(dialogue_id=[1, 1, 2, 2])
    for given in (frame, frame.to_dict("records"), frame.set_index("dialogue_id")):
        with pytest.raises(InputError, match=r"holds 2 dialogues.*extract_many"):
            as_dialogue(given)
    assert as_dialogue(frame[:2]).messages == FIRST


@pytest.mark.parametrize("between", ["", "role,text"])
def test_blocks_of_rows_with_no_id_stop_the_reader(read, between):
    text = f"role,text\nD,发烧吗？\nP,没有\n{between}\nD,发烧吗？\nP,39"
    with pytest.raises(InputError, match="may be several dialogues"):
        read("a.csv", text)
    assert read("a.csv", text, columns={"dialogue_id": "none"})[0].messages == FIRST + SECOND


def test_a_null_id_is_no_id(read):
    rows = [{"dialogue_id": None, "role": role, "content": text} for role, text in SAID]
    assert [d.id for d in read("a.jsonl", lines(*rows))] == ["a"]
    with pytest.raises(InputError, match=r"a.jsonl:2: dialogue_id is missing"):
        read("a.jsonl", lines(rows[0] | {"dialogue_id": 1}, *rows[1:]))


def test_a_bad_row_spoils_its_dialogue_and_no_other(read):
    bad = []
    text = "visit,role,text\n1,D,a\n2,D,b\n2,护士,c\n2,P,d\n3,D,e\n4,D,f\n4,P,g,h\n5,D,i\n6,D,j"
    # The row with too many cells has no sure id, so the dialogues on both sides of it go.
    assert [d.id for d in read("a.csv", text, on_bad=bad.append)] == ["1", "3", "6"]
    assert [str(error).rpartition("(")[2] for error in bad] == [f"dialogue {n})" for n in "245"]


@pytest.mark.parametrize("fault", ['{"visit": 2, "text": "x"}', "3", '{"visit": 2, "role'])
def test_a_faulty_line_never_leaves_half_a_dialogue(read, fault):
    rows = [json.dumps({"visit": n, "role": "D", "text": "x"}) for n in (1, 2, 2, 3)]
    text = "\n".join([*rows[:2], fault, *rows[2:]])
    assert [d.id for d in read("a.jsonl", text, on_bad=[].append)] == ["1", "3"]


def test_each_sheet_is_read_or_named(tmp_path, caplog):
    book = openpyxl.Workbook()
    book.active.append(["说明"])
    for name, rows in (("一月", SAID[:2]), ("二月", [SAID[2], ("患者", 39)])):
        sheet = book.create_sheet(name)
        for row in (["导出"], [], ["角色", "内容"], *rows):
            sheet.append(row)
    book.save(path := tmp_path / "a.xlsx")
    assert {d.id: d.messages for d in read_dialogues(path)} == {"a-一月": FIRST, "a-二月": SECOND}
    assert "not read: Sheet" in caplog.text
    sheet["XFD1048576"] = "x"
    book.save(path)
    with pytest.raises(InputError, match="over the limit of 10,000,000 cells"):
        list(read_dialogues(path))


def test_sharegpt_and_openai_logs(read, caplog):
    shared = [{"from": "gpt", "value": "发烧吗？"}, {"from": "human", "value": "没有"}]
    assert read("a.json", [{"id": "x", "conversations": shared}])[0].messages == FIRST
    picture = {"type": "image_url", "image_url": {"url": "data:"}}
    sent = [
        {"role": "developer", "content": "分诊"},
        {"role": "user", "content": [picture, {"type": "text", "text": "咳嗽"}]},
        {"role": "assistant", "tool_calls": [{"id": "1"}]},
        {"role": "tool", "tool_call_id": "1", "content": {"发热": 39}},
    ]
    answer = {"choices": [{"message": {"role": "assistant", "content": "几天了"}}]}
    (dialogue,) = read("b.jsonl", lines({"request": {"messages": sent}, "response": answer}))
    assert [(m.role, m.text) for m in dialogue.messages] == [
        ("ignored", "分诊"),
        ("patient", "咳嗽"),
        ("doctor", ""),
        ("ignored", ""),
        ("doctor", "几天了"),
    ]
    assert "not read: image_url" in caplog.text


def test_chips_form(read, caplog):
    def mention(name, start, attr):
        return {
            "name": name,
            "mention": "烧咳吐晕"[start],
            "range": [start, start + 1],
            "attr": attr,
        }

    marks = [
        ("发热", 0, "阴性"),
        ("咳嗽", 1, "其他"),
        ("呕吐", 2, "不标注"),
        ("undefined", 3, "阳性"),
    ]
    said = {"sender": "患者", "text": "烧咳吐晕", "ner": [mention(*mark) for mark in marks]}
    (dialogue,) = read("a.jsonl", lines({"dialog_id": 5, "dialog_info": [said]}))
    spans = Span(0, 1, Label("发热", "absent")), Span(1, 2, Label("咳嗽", "uncertain"))
    assert (dialogue.id, dialogue.messages) == ("5", (Message("patient", "烧咳吐晕", spans),))
    assert "1 mentions have no term name" in caplog.text


@pytest.mark.corpus
def test_the_chip_corpus(data):
    assert sum(d.has_spans for d in read_dialogues(data / "chip" / "dev.jsonl")) == 300


def test_statuses_as_people_write_them(read):
    written = ["阳性", "阴性", "未知", "present.", "ｐｒｅｓｅｎｔ", "Doctor_Absent", "既往"]
    (dialogue,) = read(
        "a.csv", "role,text,term,status\n" + "".join(f"P,x,t,{s}\n" for s in written)
    )
    assert [m.spans[0].label.status for m in dialogue.messages] == [
        *("present", "absent", "uncertain", "present", "present", "doctor-absent", "既往")
    ]


def test_ids_are_unique_and_can_be_written(tmp_path, caplog):
    for name in ("p1/visit.txt", "p2/visit.txt", "p2/other.txt", "z.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("医生：你好", "utf-8")
    records = ({"id": name, "messages": []} for name in ("other", "other", "\ud83d"))
    (tmp_path / "z.jsonl").write_text(lines(*records))
    ids = [d.id for d in read_dialogues(tmp_path)]
    assert ids == ["p1/visit", "other", "p2/visit", "other#2", "other#3", "?", "z.txt"]
    assert "the id other is taken, so this one is other#2" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "医生：发烧吗？\n患者：没有",
        "[10:03] 医生：发烧吗？\n[10:04] 患者：没有",
        table()[:2].to_csv(index=False),
        table()[:2].to_json(orient="records", indent=1),
        table()[:2].to_json(orient="records", lines=True),
    ],
)
def test_standard_input(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert [(d.id, d.messages) for d in read_dialogues("-")] == [("stdin", FIRST)]
    assert not sys.stdin.closed
