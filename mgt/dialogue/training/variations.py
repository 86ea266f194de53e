"""An epoch's dialogues for the mention model: real ones with other names, and invented ones.

In a corpus each term has its usual status, and a model learns that before it learns the language.
"""

import random
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from mgt.dialogue.training.grammar import Grammar
from mgt.dialogue.training.subjects import Subject, Subjects
from mgt.records import Dialogue, Label, Message, Span, speech_starts

ANY_STATUS = "(any)"  # which is not trained on
SWAPPED_TERMS = 0.75  # of the terms of a dialogue whose names are swapped
CHAINED = 0.3  # the chance that another exchange follows
EMBEDDED = 0.25  # of the exchanges stand inside a real dialogue, so that no style gives them away
BARE_ENDS = 0.3  # of the invented messages get another mark at their end, or none
PADDED = 0.15  # of them go on with a real message that mentions nothing, as people ramble
ASIDE_LENGTHS = range(8, 50)  # a shorter one may be a bare yes or no
# Corpora often mark such words along with the name, and they must stay when it goes.
AROUND_NAME = re.compile("(没有|[不没无有])?(.+?)([得的时了]?)")


def varied(
    dialogues: Sequence[Dialogue],
    subjects: Subjects,
    statuses: Collection[str],
    swaps: float,
    characters: int,
    draw: random.Random,
) -> Iterator[Dialogue]:
    """`dialogues`, the share `swaps` of them with other names; then so many invented characters."""
    grammar, asides = Grammar(subjects, draw), defaultdict(list)
    for message in (message for dialogue in dialogues for message in dialogue.messages):
        if message.spans == () and len(message.text) in ASIDE_LENGTHS:
            asides[message.role].append(message.text)

    def as_typed(message: Message) -> Message:
        if asides[message.role] and draw.random() < PADDED:
            pause = "" if message.text[-1] in "。?!," else draw.choice(",,。")
            return replace(message, text=message.text + pause + draw.choice(asides[message.role]))
        return _ended_anew(message, draw) if draw.random() < BARE_ENDS else message

    def exchange(taken: Sequence[Message]) -> list[Message]:
        nonlocal characters
        messages = grammar.exchange(taken)
        messages = list(map(as_typed, messages))
        characters -= max(sum(len(message.text) for message in messages), 1)
        if any(s.label.status not in statuses for m in messages for s in m.spans or ()):
            return []
        return messages

    embedded = EMBEDDED * characters / max(len(dialogues), 1)
    for dialogue in dialogues:
        messages, left = list(dialogue.messages), characters - embedded
        if draw.random() < swaps:
            messages = _with_other_names(messages, subjects, draw)
        seams = [n for n in speech_starts(messages)[:-1] if n and messages[n].role == "doctor"]
        for seam in sorted(draw.sample(seams, len(seams) // 4), reverse=True):
            if characters > left:
                messages[seam:seam] = exchange(messages)
        yield Dialogue(dialogue.id, tuple(messages))
    while characters > 0:
        messages = exchange(())
        while draw.random() < CHAINED:
            messages += exchange(messages)
        yield Dialogue("invented", tuple(messages))


def _ended_anew(message: Message, draw: random.Random) -> Message:
    """People often leave out the last mark, even that of a question."""
    last = max((span.end for span in message.spans or ()), default=1)
    text = message.text[:last] + message.text[last:].rstrip("。?!,")
    is_question = message.text.endswith("?")
    if is_question and not re.search("[吗么呢吧没不几多]", text[-12:]):
        return message
    return replace(
        message, text=text + ("" if is_question else draw.choice(["", "。", "。", ",", "!"]))
    )


def _with_other_names(
    messages: Sequence[Message], subjects: Subjects, draw: random.Random
) -> list[Message]:
    """Each swapped term gets one new name, wherever it is mentioned.

    Its statuses stay, except where the doctor only names it again. Corpora repeat the status there,
    although the words around it do not give it.
    """
    taken = [
        subjects.written(m.text[s.start : s.end]) for m in messages for s in m.spans or () if s.end
    ]
    others: dict[str, Subject | None] = {}
    swapped, given = [], set[Label]()
    for message in messages:
        text, done, spans = "", 0, []
        ordered = sorted(message.spans or (), key=lambda span: span.start)
        if (
            not ordered
            or any(a.end > b.start for a, b in pairwise(ordered))
            or not all(s.end for s in ordered)
        ):
            swapped.append(message)
            continue
        for span in ordered:
            mention, (term, status) = message.text[span.start : span.end], span.label
            parts = AROUND_NAME.fullmatch(mention)
            before, name, after = parts.groups("") if parts else ("", mention, "")
            if (slot := subjects.slot_for(name)) and term not in others:
                others[term] = (
                    subjects.draw(slot, taken, draw) if draw.random() < SWAPPED_TERMS else None
                )
                taken += filter(None, [others[term]])
            text += message.text[done : span.start]
            if slot and (other := others[term]):
                text, mention, term = text + before, draw.choice(other.names), other.term
                if message.role == "doctor" and span.label in given:
                    status = ANY_STATUS
            else:
                after = ""
            given.add(span.label)
            spans.append(Span(len(text), len(text) + len(mention), Label(term, status)))
            text, done = text + mention + after, span.end
        swapped.append(Message(message.role, text + message.text[done:], tuple(spans)))
    return swapped
