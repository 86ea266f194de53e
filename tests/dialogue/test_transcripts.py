"""Who speaks, and where a consultation ends, in transcripts, chat exports and subtitles."""

import docx
import pytest

from mgt import InputError, Message, as_dialogue, read_dialogues

EXCHANGE = (Message("doctor", "发烧吗？"), Message("patient", "没有"))
TYPED = "医生：发烧吗？\n患者：没有\n"


@pytest.mark.parametrize(
    "text",
    [
        "医生 2024-03-01 10:03:12\n发烧吗？\n\n患者 2024-03-01 10:03:39\n没有",
        "2024-03-01 10:03:12 医生\n发烧吗？\n2024-03-01 10:03:39 患者\n没有",
        "2024/3/1 9:03:12 医生(10086)\n发烧吗？\n2024/3/1 9:03:39 患者<a@b.cn>\n没有",
        "医生 2024年3月1日 上午10:03\n发烧吗？\n患者 2024年3月1日 上午10:04\n没有",
        "医生   0:03\n发烧吗？\n患者   0:39\n没有",
        "医生 10:03:12：\n发烧吗？\n患者 10:03:39：\n没有",
        "医生\n10:03\n发烧吗？\n患者\n10:04\n没有",
        "[10:03 AM] 医生：发烧吗？\n[10:04 AM] 患者：没有",
        "[3/1/24, 10:03:12\u202fAM] 医生: 发烧吗？\n3/1/24, 10:04 - 患者: 没有",
        "医生 (10:03:12): 发烧吗？\n患者 10:03:39: 没有",
        "2024-03-01 10:03\n医生：发烧吗？\n10:39\n患者：没有",
        "\u200b医生：发烧吗？\n\u200b患\u200b者：没有",
        "【医生】发烧吗？\n[患者] 没有",
        "医生：发烧吗？\n（患者）没有",
        "医生\t发烧吗？\n患者\t没有",
        "=====\n病例1\n-----\n" + TYPED + "=====\n",
        "1\n00:00:01,000 --> 00:00:02,000\n医生：发烧吗？\n\n"
        "2\n00:00:38,000 --> 00:00:39,000\n<i>患者：没有</i>\n",
        "WEBVTT\nKind: captions\n\nNOTE 39度\n\nfirst\n00:01.000 --> 00:02.000 align:start\n"
        "<v 医生>发烧吗？</v>\n\n00:38.000 --> 00:39.000\n<v.loud 患者>没有",
    ],
)
def test_names_and_times_never_become_text(read, text):
    (dialogue,) = read("visit.txt", text)
    assert (dialogue.id, dialogue.messages) == ("visit", EXCHANGE)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("用户12345：有", "用户12345"),
        ("用户12345：39度", "用户12345"),
        ("患者1：38度", "患者1"),
        ("患儿母亲王女士：有", "患儿母亲王女士"),
        ("患者/家属：有", "患者/家属"),
        ("SPEAKER_01：39度", "SPEAKER_01"),
        ("往事随风都随风🌸：有", "往事随风都随风🌸"),
        ("[10:03 AM] 护士：有", "护士"),
        ("小王 2024-03-01 10:03:39\n有", "小王"),
        ("【护士】有", "护士"),
    ],
)
def test_an_unknown_speaker_is_never_merged_into_the_turn_above(read, line, name):
    text = f"医生：发烧吗？\n{line}"
    with pytest.raises(InputError, match=f"a.txt:2: unknown speaker '{name}'"):
        read("a.txt", text)
    for speakers in ({name: "patient"}, {"*": "patient"}):
        (dialogue,) = read("a.txt", text, speakers=speakers)
        assert [message.role for message in dialogue.messages] == ["doctor", "patient"]


def test_a_messages_own_times_and_colons_stay_text(read):
    (dialogue,) = read("a.txt", "医生 10:03:12\n几点量的\n患者 10:03:39\n8:30\n体温：38度")
    assert dialogue.messages[1].text == "8:30\n体温：38度"
    lines = ["昨天晚上10:30量过", "量了，结果是：38度", "按1:100稀释", "见 https://a.cn"]
    (dialogue,) = read("a.txt", "\n".join(["患者：有", *lines]))
    assert dialogue.messages == (Message("patient", "有" + "".join(lines)),)


def test_a_number_on_its_own_line_is_no_date(read):
    (dialogue,) = read("a.txt", "患者：量了\n38.5\n医生：几天\n患者：有\n3-4\n医生：好")
    assert [m.text for m in dialogue.messages] == ["量了38.5", "几天", "有3-4", "好"]


@pytest.mark.parametrize(
    ("middle", "options", "cause"),
    [
        ("\n# 李四\n", {"separator": "none"}, "may start a new consultation"),
        ("医生 还有\n", {"speakers": {"*": "text"}}, "has no colon"),
    ],
)
def test_a_line_that_may_be_no_continuation_stops_the_reader(read, middle, options, cause):
    with pytest.raises(InputError, match=cause):
        read("a.txt", TYPED + middle + TYPED)
    assert (
        read("a.txt", TYPED + middle + TYPED, **options)[0].messages[1].text
        == "没有" + middle.strip()
    )


def test_a_cue_without_a_name_goes_on_unless_a_dash_says_otherwise(read):
    cues = "1\n0:00:01,0 --> 0:00:02,0\n患者：发烧没有\n\n2\n0:00:03,0 --> 0:00:04,0\n{}\n"
    (dialogue,) = read("a.srt", cues.format("39"))
    assert dialogue.messages == (Message("patient", "发烧没有"), Message("patient", "39"))
    with pytest.raises(InputError, match=r"a.srt:7: a dash marks a new speaker"):
        read("a.srt", cues.format("- 好的"))


@pytest.mark.parametrize(
    ("text", "ids", "separator"),
    [
        ("病例1\n{0}=====\n病例2\n{0}", ["a-病例1", "a-病例2"], None),
        ("## Case 7\n{0}\n## Case 9\n{0}", ["a-Case 7", "a-Case 9"], None),
        ("就诊号：A1\n{0}就诊号：A2\n{0}", ["a-A1", "a-A2"], None),
        ("病例一：男，3岁\n{0}病例二：女，5岁\n{0}", ["a-病例一", "a-病例二"], None),
        ("患者1\n{0}【第2位】\n{0}", ["a-患者1", "a-第2位"], None),
        ("{0}---\n{0}", ["a-1", "a-2"], None),
        ("{0}\f{0}", ["a-1", "a-2"], None),
        ("门诊记录\n{0}\n门诊记录\n{0}", ["a-1", "a-2"], None),
        ("姓名：张三\n年龄：3\n{0}姓名：李四\n年龄：5\n{0}", ["a-1", "a-2"], None),
        ("{0}\n{0}", ["a-1", "a-2"], "blank"),
        ("{0}下一位\n{0}", ["a-1", "a-2"], "下一位"),
    ],
)
def test_several_consultations_in_one_file(read, text, ids, separator):
    dialogues = read("a.txt", text.format(TYPED), separator=separator)
    assert [(d.id, d.messages) for d in dialogues] == [(name, EXCHANGE) for name in ids]


@pytest.mark.parametrize(
    "text",
    [
        "医生：发烧吗？\n-----\n患者：没有",
        "医生：发烧吗？\n2024-03-08\n患者：没有",
        "2. 医生：发烧吗？\n1. 患者：没有",
    ],
)
def test_a_doubtful_end_stops_until_it_is_settled(read, text):
    with pytest.raises(InputError, match=r"a.txt:2: .*--separator none"):
        read("a.txt", text)
    assert read("a.txt", text, separator="none")[0].messages == EXCHANGE


def test_an_empty_line_is_a_pause_unless_a_consultation_seems_to_start(read, caplog):
    (dialogue,) = read("a.txt", f"{TYPED}\n医生：咳嗽吗？\n患者：有")
    assert (len(dialogue.messages), "--separator blank" in caplog.text) == (4, True)
    for second in (TYPED, "患者：医生你好，孩子发烧\n医生：几天了"):
        with pytest.raises(InputError, match=r"a.txt:4: .*--separator blank"):
            read("a.txt", f"{TYPED}\n{second}")
        assert len(as_dialogue(f"{TYPED}\n{second}", separator="none").messages) == 4


def test_a_bad_consultation_is_skipped_whole(read):
    bad = []
    text = f"病例1\n{TYPED}病例2\n护士：量一下\n{TYPED}病例3\n{TYPED}"
    assert [d.id for d in read("a.txt", text, on_bad=bad.append)] == ["a-病例1", "a-病例3"]
    assert ["a.txt:5: unknown speaker" in str(error) for error in bad] == [True]


def test_in_python_a_sentence_is_the_patients_and_a_text_is_one_consultation():
    assert as_dialogue("孩子发烧了").messages == (Message("patient", "孩子发烧了"),)
    for text, cause in (
        ("发烧吗\n没有", "no line starts with a speaker"),
        (f"{TYPED}===\n{TYPED}", "holds 2 dialogues"),
        ("visit.txt", "names a file"),
    ):
        with pytest.raises(InputError, match=cause):
            as_dialogue(text)


@pytest.mark.parametrize("form", ["paragraphs", "table", "table with a header"])
def test_word_documents(tmp_path, caplog, form):
    document = docx.Document()
    document.sections[0].header.add_paragraph("儿科门诊")
    rows = [("角色", "内容")] * ("header" in form) + [("医生", "发烧吗？"), ("患者", "没有")]
    if form == "paragraphs":
        document.add_paragraph("医生：发烧吗？")
        answer = document.add_paragraph("患者：")
        for change, words in (("del", "有"), ("ins", "没有")):  # tracked changes
            answer._p.append(tracked := docx.oxml.OxmlElement(f"w:{change}"))
            tracked.append(answer.add_run(words)._r)
    else:
        for row, cells in zip(document.add_table(len(rows), 2).rows, rows, strict=True):
            row.cells[0].text, row.cells[1].text = cells
    document.save(tmp_path / "a.docx")
    assert [d.messages for d in read_dialogues(tmp_path)] == [EXCHANGE]
    assert "not read: header" in caplog.text
