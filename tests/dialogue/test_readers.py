import json
import zipfile

import pytest

from mgt import InputError, Message, as_dialogue, read_dialogues
from mgt.dialogue.readers import conventions
from mgt.records import Label, Span, Window

EXPECTED = (Message("doctor", "有没有发热？"), Message("patient", "没有，10:30量过。"))
CHAT = [
    {"role": "assistant", "content": "有没有发热？"},
    {"role": "user", "content": "没有，10:30量过。"},
]


@pytest.mark.parametrize(
    "text",
    [
        "医生：有没有发热？\n患者：没有，10:30量过。",
        "\ufeff大夫: 有没有发热？\r\n\r\n病人 ：没有，10:30量过。\r\n",
        "门诊记录\n日期：2026-01-05\n\nD:有没有发热？\rp:没有，10:30量过。",
        "对话：\nDOCTOR：有没有\n  发热？\n　家长：\n没有，\n10:30量过。",
        "[10:02] 医生：有没有发热？\n2026-01-05 10:03:07 患者（妈妈）：没有，10:30量过。",
        "- 医生 10:02：有没有发热？\n**患者：**没有，10:30量过。",
        "医生：有没有发热？ 患者：没有，10:30量过。",
        "1. 【医生】：有没有发热？\n2. **Patient**: 没有，10:30量过。",
    ],
)
def test_a_transcript_reads_the_same_however_it_was_typed(read, text):
    assert read("visit.txt", text)[0].messages == as_dialogue(text).messages == EXPECTED


def test_an_unknown_speaker_gets_the_place_and_the_fix(read):
    text = "医生：有没有发热？\n护士：量一下。\n体温：38度"
    with pytest.raises(
        InputError, match=r"a.txt:2: unknown speaker '护士'.*--speaker '护士=doctor'"
    ):
        read("a.txt", text)
    with pytest.raises(InputError, match=r"a.txt:1: unknown speaker '妈妈'"):
        read("a.txt", "妈妈：孩子发热\n医生：几天了")
    with pytest.raises(InputError, match="unknown speaker '儿童医院呼吸科王医生'"):
        read("a.txt", "患者：你好\n儿童医院呼吸科王医生：几天了")
    (dialogue,) = read("a.txt", text, speakers={"护士": "doctor", "体温": "text"})
    assert dialogue.messages[1:] == (Message("doctor", "量一下。体温：38度"),)


def test_a_title_is_reported(read, caplog):
    read("a.txt", "孩子发热\n医生：几天了")
    assert "above line 2 is taken as a title" in caplog.text


@pytest.mark.parametrize("encoding", ["gb18030", "utf-16"])
def test_other_encodings_must_be_named(read, encoding):
    text = "医生：有没有发热？\n患者：没有，10:30量过。"
    with pytest.raises(InputError, match=r"not UTF-8.*--encoding"):
        read("a.txt", text, encoding)
    assert read("a.txt", text, encoding, encoding=encoding)[0].messages == EXPECTED


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", "\ufeff" + json.dumps({"id": 7, "messages": CHAT}) + "\r\n\r\n"),
        ("a.jsonl", json.dumps(CHAT)),
        ("a.jsonl", "\n".join(map(json.dumps, CHAT))),
        ("a.json", "\n".join(map(json.dumps, CHAT))),
        ("a.json", CHAT),
        ("a.jsonl", [{"messages": CHAT}]),
        ("a.json", [{"Turns": [{"Speaker": m["role"], "Text": m["content"]} for m in CHAT]}]),
        (
            "a.json",
            {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]},
        ),
        ("a.csv", "dialogue_id,speaker,text\n1,医生,有没有发热？\n1,患者,没有，10:30量过。\n"),
        (
            "a.csv",
            "\ufeffExport\r\n\r\nRole; Content;\r\n"
            '"D";有没有发热？;\r\n;;\r\nP; "没有，10:30量过。";',
        ),
        ("a.tsv", "对话编号\t角色\t内容\n1\t医生\t有没有发热？\n\t患者\t没有，10:30量过。"),
    ],
)
def test_json_and_csv_give_the_same_record(read, name, text):
    (dialogue,) = read(name, text)
    assert dialogue.messages == EXPECTED


def test_a_system_message_keeps_its_number_and_is_reported(caplog):
    dialogue = as_dialogue([{"role": "system", "content": "发热门诊"}, *CHAT])
    assert (dialogue.messages[0].role, dialogue.messages[1:]) == ("ignored", EXPECTED)
    assert "'system' are not read" in caplog.text


def test_csv_rows_carry_labels(read):
    (dialogue,) = read(
        "a.csv", "speaker,text,term,status\nP,不发热但拉肚子,发热;腹泻,Absent;present\nD,好,,"
    )
    assert [m.spans for m in dialogue.messages] == [
        (Span(1, 3, Label("发热", "absent")), Span(0, 0, Label("腹泻", "present"))),
        (),
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "", "no line starts with a speaker"),
        ("a.jsonl", "", "holds no dialogue"),
        ("a.jsonl", '[]\n{"messages": [', "a.jsonl:2: not valid JSON"),
        ("a.jsonl", '{"text": "x"}', 'a.jsonl:1: a dialogue needs "messages"'),
        ("a.jsonl", '[{"role": "D", "content": 3}]', '"content" must be text'),
        (
            "a.jsonl",
            '[{"role": "D", "content": "x", '
            '"spans": [{"start": 0, "end": 2, "term": "t", "status": "s"}]}]',
            "do not slice 1 characters",
        ),
        ("a.jsonl", '{"messages": [], "labels": [{"term": "t"}]}', "needs a term and a status"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", {"dialogue-content": [{"speaker": "医生"}]}, "'sentence' is missing"),
        ("a.csv", "a,b\n1,2", "no header row"),
        ("a.csv", "speaker,text\nD,x,y", "a.csv:2: 3 cells under 2 headings"),
        ("a.csv", 'speaker,text\nD,"x\nP,y', "a.csv:2: not valid CSV"),
        ("a.csv", "id,speaker,text\n1,D,x\n2,D,y\n1,P,z", "a.csv:4: dialogue '1' comes back"),
        ("a.csv", "id,speaker,text\n1,D,x\n2,P,y", "id differs in every row"),
        ("a.xlsx", "", "not a readable workbook"),
        ("a.doc", "", "save it as .docx"),
        ("a.zip", "x", "not a readable archive"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_refused_with_the_place(read, name, text, message):
    with pytest.raises(InputError, match=message):
        read(name, text)


def test_size_limits(read, monkeypatch):
    monkeypatch.setattr(conventions, "MAX_DIALOGUE_CHARACTERS", 10)
    for name, text in (("a.txt", "D:" + "x" * 100), ("a.json", CHAT)):
        with pytest.raises(InputError, match="over the limit of 10"):
            read(name, text)


def test_cmdd_as_a_file_a_folder_or_a_zip(read, tmp_path, caplog):
    def sentence(speaker, text="好", label="O", terms=(), types=()):
        return {
            "speaker": speaker,
            "sentence": text,
            "label": label,
            "normalized": terms,
            "type": types,
        }

    content = [
        sentence("患者", "发烧咳", "IIB", ["发热", "咳嗽"], ["1"]),
        sentence("患者", "", ""),
        sentence("医生", "吐吗", "OO", ["呕吐"], ["2"]),
        *(sentence(speaker) for speaker in ["患者", "医生"] * 2 + ["患者"]),
    ]
    (dialogue,) = read("a.json", {"example-id": "9", "dialogue-content": content})
    fever, cough, vomit = (
        Label("发热", "present"),
        Label("咳嗽", "uncertain"),
        Label("呕吐", "absent"),
    )
    assert dialogue.windows == (Window(0, 6, (fever, cough, vomit)), Window(2, 7, (vomit,)))
    assert dialogue.messages[0].spans == (Span(0, 2, fever), Span(2, 3, cough))
    assert "1 terms lack a status" in caplog.text
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(tmp_path / "a.json", "dev/a.json")
        archive.writestr("__MACOSX/dev/._a.json", b"\xff")
    assert list(read_dialogues(tmp_path / "a.zip")) == list(read_dialogues(tmp_path)) == [dialogue]


def test_both_chunyu_forms(read):
    said, labels = ["患者:头晕", "医生:不像"], ["症状:头晕-状态:阳性", "症状:头晕-状态:医生阴性"]
    windows = [{"utterances": [""] * (5 - n) + said[:n], "label": labels[:n]} for n in (1, 2)]
    (by_window,) = read("a.json", [windows])
    (whole,) = read("b.json", [{"utterance": said, "label": ["症状:头晕-未知"]}])
    assert (
        by_window.messages
        == whole.messages
        == (Message("patient", "头晕"), Message("doctor", "不像"))
    )
    assert [w.labels for w in by_window.windows] == [
        (("头晕", "present"),),
        (("头晕", "doctor-absent"),),
    ]
    assert (whole.labels, whole.categories) == ((("头晕", "uncertain"),), (("头晕", "症状"),))


@pytest.mark.corpus
@pytest.mark.parametrize(
    ("name", "windows"),
    [
        ("cmdd/train.zip", 30_333),
        ("cmdd/dev.zip", 9806),
        ("cmdd/test.zip", 9866),
        ("chunyu/dev.json", 2694),
    ],
)
def test_the_corpora_have_the_papers_windows(data, name, windows):
    assert sum(len(d.windows) for d in read_dialogues(data / name)) == windows
