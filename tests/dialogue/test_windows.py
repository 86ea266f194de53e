import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mgt import Dialogue, Message, build_lattice
from mgt.dialogue.windows import labelled_windows, windows_in
from mgt.records import Label, Span
from mgt.text.lattice import CHARACTER, ROLE


def test_labelled_windows_count_a_long_speech_as_extraction_does():
    fever, cough = Label("发热", "present"), Label("咳嗽", "absent")
    text = "发热" + "，嗯" * 1600 + "咳嗽"
    spans = Span(0, 2, fever), Span(len(text) - 2, len(text), cough)
    dialogue = Dialogue("1", (Message("patient", text, spans), Message("doctor", "好", ())))
    lattice = build_lattice(dialogue.messages)
    windows = labelled_windows(dialogue, lattice)
    alone = [(turn, turn + 1) for turn in range(5)]
    assert [window.turns for window in windows] == windows_in(lattice) == [*alone, (5, 7)]
    assert [window.labels for window in windows] == [(fever,), (), (), (), (), (cough,)]


@given(st.lists(st.integers(0, 150), min_size=1, max_size=5), st.sampled_from("。，"))
def test_a_long_speech_is_read_once_and_never_cut_inside_a_clause(lengths, stop):
    clause = "孩子没有发烧" + stop
    lattice = build_lattice([Message("patient", clause * length) for length in lengths])
    turns = [turn for window in windows_in(lattice) for turn in range(*window)]
    assert turns == list(range(lattice.turns))
    assert not (lattice.offset[lattice.kind == ROLE] % len(clause)).any()
    assert np.bincount(lattice.turn[lattice.kind == CHARACTER], minlength=1).max() <= 600
    assert bool(lattice.cuts) == (len(clause) * sum(lengths) > 600)
