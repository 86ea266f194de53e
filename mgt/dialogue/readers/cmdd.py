"""CMDD (Lin et al., 2019): a JSON object for each dialogue, labelled character by character."""

import re
from collections import Counter
from itertools import zip_longest
from typing import Any

from mgt.dialogue.readers.speakers import Speakers
from mgt.dialogue.windows import sliding, window_of
from mgt.io.escaping import encodable
from mgt.records import Dialogue, Label, Message, Span, speech_starts

STATUSES = {"1": "present", "2": "absent", "3": "uncertain"}
MARKED = re.compile(r"[BI]I*")  # a few spans lack their B


def read_cmdd(
    record: dict[str, Any], identifier: str, place: str, speakers: Speakers, flaws: Counter[str]
) -> Dialogue:
    messages = tuple(
        Message(
            speakers.role(entry["speaker"], place),
            encodable(entry["sentence"]),
            _spans(entry, flaws),
        )
        for entry in record["dialogue-content"]
    )
    starts = speech_starts(messages)
    runs = sliding(len(starts) - 1)[:-1]  # the paper leaves out each dialogue's last
    windows = tuple(window_of(messages, starts[first], starts[stop]) for first, stop in runs)
    is_labelled = any(message.spans is not None for message in messages)
    return Dialogue(identifier, messages, windows if is_labelled else None)


def _spans(entry: dict[str, Any], flaws: Counter[str]) -> tuple[Span, ...] | None:
    if "normalized" not in entry:
        return None
    labels = []
    for term, status in zip_longest(entry["normalized"], entry["type"][: len(entry["normalized"])]):
        if str(status) not in STATUSES:
            flaws["terms lack a status and are read as uncertain"] += 1
        labels.append(Label(term, STATUSES.get(str(status), "uncertain")))
    places = [match.span() for match in MARKED.finditer(entry["label"])]
    if len(places) != len(labels) or (places and places[-1][1] > len(entry["sentence"])):
        flaws[
            "sentences have marks that do not fit their terms; their terms are kept unplaced"
        ] += 1
        places = [(0, 0)] * len(labels)
    return tuple(Span(*place, label) for place, label in zip(places, labels, strict=True))
