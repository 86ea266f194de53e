"""CHIP-MDCFNPC (CHIP 2021): a JSON object for each dialogue, with mentions in each message."""

from collections import Counter
from typing import Any

from mgt.dialogue.readers.chat import dialogue_of, id_text, make_label, read_message
from mgt.dialogue.readers.conventions import Conventions
from mgt.errors import InputError
from mgt.records import Dialogue, Message, Span

STATUSES = {"阳性": "present", "阴性": "absent", "其他": "uncertain"}
NOT_THE_PATIENTS, UNNAMED = "不标注", "undefined"


def read_chip(
    record: dict[str, Any], identifier: str, place: str, conventions: Conventions
) -> Dialogue:
    entries = record["dialog_info"]
    mentions = [mention for entry in entries for mention in entry.get("ner") or ()]
    # The test set marks the mentions and leaves their statuses empty.
    is_labelled = any(m.get("attr") for m in mentions) or (
        not mentions and any("ner" in entry for entry in entries)
    )
    messages = []
    for entry in entries:
        said = {"role": entry["sender"], "content": entry["text"]}
        message = read_message(said, place, conventions)
        spans = _spans(entry, place, conventions.flaws) if is_labelled else None
        messages.append(Message(message.role, message.text, spans))
    return dialogue_of(id_text(record.get("dialog_id")) or identifier, messages)


def _spans(entry: dict[str, Any], place: str, flaws: Counter[str]) -> tuple[Span, ...]:
    spans = []
    for mention in entry.get("ner") or ():
        if not mention.get("attr"):
            flaws["mentions have no status and are no labels"] += 1
        elif mention["attr"] == NOT_THE_PATIENTS:
            flaws["mentions are not about the patient and are no labels"] += 1
        elif mention["name"] in (UNNAMED, ""):
            flaws["mentions have no term name and are no labels"] += 1
        elif mention["attr"] not in STATUSES:
            raise InputError(f"{place}: unknown attr {mention['attr']!r}")
        else:
            start, end = mention["range"]
            if not 0 <= start < end or entry["text"][start:end] != mention["mention"]:
                flaws["mentions are not at their range; their terms are kept unplaced"] += 1
                start = end = 0
            label = make_label(mention["name"], STATUSES[mention["attr"]], place)
            spans.append(Span(start, min(end, len(entry["text"])), label))
    return tuple(spans)
