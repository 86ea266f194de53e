"""The standard statuses, and the other ways in which people write them."""

import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache

from mgt.records import Dialogue, Label, Message

SPELLINGS = {
    "present": "阳性 陽性 有 是 存在 肯定",
    "absent": "阴性 陰性 无 無 没有 沒有 否 不存在 否定",
    "uncertain": "未知 不确定 不確定 不详 不詳 不清楚",
    "doctor-present": "医生阳性 醫生陽性",
    "doctor-absent": "医生阴性 醫生陰性",
}
_STANDARD = {
    name: status for status, names in SPELLINGS.items() for name in (status, *names.split())
}


@lru_cache(1024)
def standard_status(status: str) -> str:
    """A status of the user's own stays as it is."""
    plain = unicodedata.normalize("NFKC", status).casefold().strip(" \t.。,;!\u200b")
    return _STANDARD.get(plain.replace("_", "-").replace(" ", "-"), status)


def standard_labels(labels: Iterable[Label]) -> tuple[Label, ...]:
    return tuple({Label(term, standard_status(status)): None for term, status in labels})


def with_standard_statuses(dialogue: Dialogue) -> Dialogue:
    return relabelled(dialogue, standard_labels)


def relabelled(
    dialogue: Dialogue, change: Callable[[Iterable[Label]], tuple[Label, ...]]
) -> Dialogue:
    """With `change` applied to its labels, whether by span, by window or as a whole."""

    def changed(message: Message) -> Message:
        if not message.spans:
            return message
        spans = (replace(span, label=change([span.label])[0]) for span in message.spans)
        return replace(message, spans=tuple(spans))

    windows, labels = dialogue.windows, dialogue.labels
    return replace(
        dialogue,
        messages=tuple(map(changed, dialogue.messages)),
        windows=windows and tuple(replace(w, labels=change(w.labels)) for w in windows),
        labels=labels and change(labels),
    )
