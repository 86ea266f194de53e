from mgt import Dialogue, Message, build_lattice
from mgt.dialogue.windows import labelled_windows, sliding
from mgt.records import Label, Span


def test_labelled_windows_count_a_long_speech_as_extraction_does():
    fever, cough = Label("发热", "present"), Label("咳嗽", "absent")
    text = "发热" + "，嗯" * 1600 + "咳嗽"
    spans = Span(0, 2, fever), Span(len(text) - 2, len(text), cough)
    dialogue = Dialogue("1", (Message("patient", text, spans), Message("doctor", "好", ())))
    lattice = build_lattice(dialogue.messages)
    windows = labelled_windows(dialogue, lattice)
    assert (
        [window.turns for window in windows] == sliding(lattice.turns) == [(0, 5), (1, 6), (2, 7)]
    )
    assert [window.labels for window in windows] == [(fever,), (cough,), (cough,)]
