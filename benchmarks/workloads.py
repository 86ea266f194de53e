"""Labelled dialogues to measure the models on: a corpus's, or seeded ones."""

from itertools import cycle, islice

import numpy as np

from benchmarks.lattices import TURNS_IN_DIALOGUE, turn_characters
from mgt.dialogue.readers.dialogues import read_dialogues
from mgt.records import Dialogue, Label, Message, Role, Span

TERMS = ["咳嗽", "发热", "腹泻", "呕吐", "鼻塞", "皮疹"]
FILLERS = ["孩子", "今天", "晚上", "有点", "没有", "吃", "了", "的", "吗", "，"]


def consultations(count: int, corpus: str | None = None) -> list[Dialogue]:
    """Labelled dialogues: the corpus's first, or random words with a term now and then."""
    if corpus:
        return list(islice(cycle(read_dialogues(corpus)), count))
    random = np.random.default_rng(0)

    def message(role: Role) -> Message:
        words = random.choice(FILLERS, turn_characters(random, 1)[0] * 2 // 3 + 1).tolist()
        if random.random() < 0.6:
            return Message(role, "".join(words), ())
        term, status = str(random.choice(TERMS)), str(random.choice(["present", "absent"]))
        return Message(role, term + "".join(words), (Span(0, len(term), Label(term, status)),))

    sizes = [random.integers(*TURNS_IN_DIALOGUE) for _ in range(count)]
    return [
        Dialogue(str(number), tuple(message(("patient", "doctor")[t % 2]) for t in range(size)))
        for number, size in enumerate(sizes)
    ]
