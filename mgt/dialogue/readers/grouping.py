"""Which dialogue a row belongs to, and the signs that rows of several have been taken for one."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from mgt.dialogue.readers.chat import TOOL_CALLS, id_text
from mgt.dialogue.readers.conventions import Conventions
from mgt.dialogue.readers.fields import ID_FIELDS, field_of, plain_key
from mgt.errors import InputError
from mgt.records import Message

COUNTER = re.compile(
    r"|unnamed\d+|序号|行号|轮次|no\.?|#|(row|line|turn|seq|sentence|utterance)(id|no|number|index)?"
    r"|index|idx|order|sequence"
)
# These say something of one message, and nothing of whose it is.
OF_A_MESSAGE = re.compile(
    r".*(time|timestamp|时间|时刻)|(created|updated|sent)(at)?|ts|(message|msg|toolcall|call)id|消息id"
    r"|(message|msg)?type|(消息)?类型|weight|loss|refusal|notes?|comments?|备注|intent|意图"
    r"|dialogueact|sentiment|emotion|情绪|confidence|置信度|duration|时长"
)
ONE_DIALOGUE = "or --column dialogue_id=none if all rows are one dialogue"


class Row(NamedTuple):
    place: str
    cells: Mapping[str, Any]

    def text(self, key: str) -> str:
        value = self.cells.get(key)
        return "" if isinstance(value, list | dict) else id_text(value).strip()


class Grouping:
    """Chosen from the first rows of a table. `keys` hold the dialogue's id, if anything does."""

    def __init__(
        self, first: Sequence[Row], conventions: Conventions, is_table: bool = False
    ) -> None:
        self._conventions = conventions
        self.is_named = conventions.columns.names_ids
        names = tuple({name: None for row in first for name in row.cells})
        self.keys = (conventions.columns.id_keys(names, first[0].place) if first else None) or []
        if self.is_named:
            return
        of = conventions.columns.keys(names).of
        values = {f: [*filter(None, (r.text(of[f]) for r in first))] for f in ID_FIELDS if f in of}
        ids = values.get("id", [])
        if len(set(ids)) == len(ids) > 1 and (len(ids) == len(first) or not is_table):
            del values["id"]  # it numbers the messages
            if is_table and not any(values.values()):
                raise InputError(
                    f"{first[0].place}: the column {of['id']} differs in every row. Give --column "
                    f"dialogue_id={of['id']} if each row is a dialogue, {ONE_DIALOGUE}"
                )
        # A column with nothing in its first rows may still be filled further down.
        self.keys = [of[field] for field in sorted(values, key=lambda f: not values[f])][:1]

    def id_of(self, row: Row) -> str:
        parts = [row.text(key) for key in self.keys]
        return "/".join(parts) if any(parts) else ""

    def check(self, rows: Sequence[Row], messages: Sequence[Message], enclosed: bool) -> None:
        """Stop if these rows may be of several dialogues, and name the columns that are not read.

        Rows that a record encloses or a visit's id joins are doubted only on another id's word.
        """
        names = tuple({name: None for row in rows for name in row.cells})
        keys = self._conventions.columns.keys(names)
        ids = [n for n in names if field_of(n) in ID_FIELDS and n not in self.keys]
        others = [name for name in keys.unknown if name not in self.keys]
        if not self.is_named:
            if enclosed or (self.keys and field_of(self.keys[0]) != "patient"):
                doubted = [name for name in ids if field_of(name) != "id"]
            else:
                doubted = ids + others
            for name in doubted:
                if row := _sign_of_several(name, rows, messages, bool(self.keys)):
                    raise InputError(
                        f"{row.place}: the column {name} changes here, so these rows may be "
                        "several dialogues. Give --column "
                        f"dialogue_id={'+'.join(map(str, [*self.keys, name]))} to part them by it, "
                        + (f"or --column dialogue_id={self.keys[0]}" if self.keys else ONE_DIALOGUE)
                    )
        unread = [name for name in (*keys.spare, *others) if name not in self.keys]
        unread += [keys.of[f] for f in ("labels", "windows", "messages") if f in keys.of]
        if ("term" in keys.of) != ("status" in keys.of):
            unread.append(keys.of.get("term") or keys.of["status"])
        if unread:
            self._conventions.not_read(rows[0].place, "columns", unread)


def _sign_of_several(
    name: str, rows: Sequence[Row], messages: Sequence[Message], has_id: bool
) -> Row | None:
    """The first row at which a column changes otherwise than by speaker or by message."""
    key, field = plain_key(name), field_of(name)
    if OF_A_MESSAGE.fullmatch(key) or name in TOOL_CALLS:
        return None
    cells = [
        (row, message.role, row.text(name))
        for row, message in zip(rows, messages, strict=True)
        if message.role != "ignored" and row.text(name)
    ]
    if COUNTER.fullmatch(key):
        numbers = [(row, int(text)) for row, _, text in cells if re.fullmatch(r"\d{1,18}", text)]
        return next((row for (_, a), (row, b) in pairwise(numbers) if b < a), None)
    is_id = field in ID_FIELDS and field != "id"
    spoken = sum(message.role != "ignored" for message in messages)
    is_exchange = has_id or len({role for _, role, _ in cells}) > 1
    if not is_id and is_exchange and len({text for _, _, text in cells}) == spoken:
        return None
    # A column with gaps may be an id that is written only on each dialogue's first row.
    may_follow_speaker = not is_id and len(cells) == spoken
    seen: dict[str, str] = {}
    for row, role, text in cells:
        if seen.setdefault(role if may_follow_speaker else "", text) != text:
            return row
    return None
