"""The names that users give their JSON keys and CSV columns, and rows grouped into dialogues."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache

from mgt.errors import InputError
from mgt.records import Dialogue, Label, Message

SYNONYMS = {
    "dialogue": "dialogue dialogueid dialog dialogid conversationid chatid sessionid visitid "
    "consultationid 对话 对话id 对话编号 会话id",
    "id": "id 编号",
    "messages": "messages turns conversation conversations",
    "role": "role speaker from 角色 说话人 发言人",
    "content": "content text message utterance sentence value 内容 文本",
    "labels": "labels findings",
    "term": "term 术语 症状",
    "status": "status 状态",
}
_CANONICAL = {name: field for field, names in SYNONYMS.items() for name in names.split()}
STANDARD_STATUSES = ("present", "absent", "uncertain", "doctor-present", "doctor-absent")


@lru_cache(1024)
def canonical(name: str) -> str:
    plain = re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())
    return _CANONICAL.get(plain, plain)


def make_label(term: object, status: object, place: str) -> Label:
    if not (isinstance(term, str) and isinstance(status, str) and term.strip() and status.strip()):
        raise InputError(f"{place}: a label needs a term and a status, got {term!r} and {status!r}")
    status = status.strip()
    return Label(term.strip(), status.lower() if status.lower() in STANDARD_STATUSES else status)


def group_rows(rows: Iterable[tuple[str, str, Message]], default_id: str) -> Iterator[Dialogue]:
    """Rows of (place, dialogue id, message). An empty id continues the dialogue above."""
    current, messages, finished = default_id, list[Message](), set()
    for place, identifier, message in rows:
        if identifier and identifier != current:
            if messages:
                yield Dialogue(current, tuple(messages))
                finished.add(current)
            if identifier in finished:
                raise InputError(
                    f"{place}: dialogue {identifier!r} comes back after another; "
                    "keep each dialogue's rows together"
                )
            current, messages = identifier, []
        messages.append(message)
    if messages:
        yield Dialogue(current, tuple(messages))
