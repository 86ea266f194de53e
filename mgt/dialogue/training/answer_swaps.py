"""Short exchanges whose answer is exchanged for another, so that the answer must decide the status.

In real consultations a question alone foretells its status: asked whether a child has a fever, most
parents say no. A model learns that first, and then takes a plain yes for a no.
"""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, takewhile
from typing import NamedTuple

from mgt.dialogue.windows import window_of
from mgt.records import Dialogue, Label, Message

YES_OR_NO = re.compile("吗|有没有|有无|是否")
LONGEST_ANSWER = 4  # characters
FEWEST_USES = 4
AGREEMENT = 0.75  # of an answer's uses must have one status
MOST_CONTEXT = 2  # messages kept on each side
PUNCTUATION = "。，！.,!~ "


class Exchange(NamedTuple):
    messages: Sequence[Message]
    question: int
    answer: str
    status: str


def with_swapped_answers(
    dialogues: Sequence[Dialogue], copies: int, seed: int
) -> Iterator[Dialogue]:
    """`copies` of each yes-or-no question, each with a stock answer of some status."""
    exchanges = [exchange for dialogue in dialogues for exchange in _exchanges(dialogue.messages)]
    answers = _stock_answers(exchanges)
    if len(answers) < 2:
        return
    draw = random.Random(seed)
    for exchange in exchanges * copies:
        (status,) = draw.choices(list(answers), [len(said) ** 0.5 for said in answers.values()])
        yield _swapped(exchange, status, draw.choice(answers[status]), draw)


def _exchanges(messages: Sequence[Message]) -> Iterator[Exchange]:
    """A doctor's yes-or-no question about new terms, which share a status, and the reply."""
    known: set[str] = set()
    for index, (question, answer) in enumerate(pairwise(messages)):
        labels = {span.label for span in question.spans or ()}
        terms, statuses = {x.term for x in labels}, {x.status for x in labels}
        is_asked = (question.role, answer.role) == ("doctor", "patient") and YES_OR_NO.search(
            question.text
        )
        if is_asked and len(statuses) == 1 and terms.isdisjoint(known):
            yield Exchange(messages, index, "" if answer.spans else answer.text, *statuses)
        known |= terms


def _stock_answers(exchanges: Sequence[Exchange]) -> dict[str, list[str]]:
    """For each status, every use of a short answer that nearly always means it."""
    uses: defaultdict[str, list[Exchange]] = defaultdict(list)
    for exchange in exchanges:
        if 0 < len(words := exchange.answer.strip(PUNCTUATION)) <= LONGEST_ANSWER:
            uses[words].append(exchange)
    answers: dict[str, list[str]] = {}
    for same in uses.values():
        ((status, count),) = Counter(exchange.status for exchange in same).most_common(1)
        if count >= max(FEWEST_USES, AGREEMENT * len(same)):
            answers.setdefault(status, []).extend(exchange.answer for exchange in same)
    return answers


def _swapped(exchange: Exchange, status: str, answer: str, draw: random.Random) -> Dialogue:
    messages, index = exchange.messages, exchange.question
    question = messages[index]
    spans = tuple(replace(s, label=Label(s.label.term, status)) for s in question.spans or ())
    terms = {span.label.term for span in spans}

    def context(nearest_first: Sequence[Message]) -> list[Message]:
        # A message that names one of the terms would contradict the new answer.
        some = nearest_first[: draw.randint(0, MOST_CONTEXT)]
        return list(
            takewhile(lambda m: terms.isdisjoint(s.label.term for s in m.spans or ()), some)
        )

    before, after = context(messages[:index][::-1]), context(messages[index + 2 :])
    kept = (
        *reversed(before),
        replace(question, spans=spans),
        Message("patient", answer, ()),
        *after,
    )
    return Dialogue("swapped", kept, (window_of(kept, 0, len(kept)),))
