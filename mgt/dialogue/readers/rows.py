"""Dialogues from rows that each hold a message, whether of a table, of JSON or of a data frame."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

from mgt.dialogue.readers.chat import dialogue_of, read_message
from mgt.dialogue.readers.conventions import Conventions, Outcome, check_size
from mgt.dialogue.readers.grouping import Grouping, Row
from mgt.errors import InputError
from mgt.records import Message

SAMPLE_ROWS = 50


class _Gathering:
    """The rows of one dialogue. One bad row spoils it all, since any row can decide a status."""

    def __init__(self, identifier: str, problem: InputError | None = None) -> None:
        self.id, self.problem = identifier, problem
        self.rows: list[Row] = []
        self._messages: list[Message] = []
        self._characters = 0

    def add(self, row: Row, conventions: Conventions) -> None:
        try:
            message = read_message(row.cells, row.place, conventions)
            self._characters += len(message.text) + 1
            check_size(row.place, self._characters, len(self.rows) + 1)
        except InputError as error:
            self.problem = error
        else:
            self.rows.append(row)
            self._messages.append(message)

    def outcome(self, grouping: Grouping) -> Outcome:
        try:
            grouping.check(self.rows, self._messages, enclosed=False)
        except InputError as error:
            return error
        return dialogue_of(self.id, self._messages)


def group_rows(
    rows: Iterable[Row | InputError], default_id: str, conventions: Conventions, is_table: bool
) -> Iterator[Outcome]:
    """An error among `rows` stands for a row that could not be parsed, and so has no id."""
    rows = iter(rows)
    first = list(islice(rows, SAMPLE_ROWS))
    if not (sample := [row for row in first if isinstance(row, Row)]):
        yield from (error for error in chain(first, rows) if isinstance(error, InputError))
        return
    grouping = Grouping(sample, conventions, is_table)
    current, finished = _Gathering(default_id), set[str]()
    has_id, stray = False, None
    for row in chain(first, rows):
        was_sound = current.problem is None
        if isinstance(row, InputError):
            stray = current.problem = row
            was_sound = True
        elif (identifier := grouping.id_of(row)) and identifier != current.id:
            if was_sound and current.rows:
                yield current.outcome(grouping)
            if current.rows or not was_sound:
                finished.add(current.id)
            current, was_sound = _Gathering(identifier), True
            if identifier in finished:
                current.problem = InputError(
                    f"{row.place}: dialogue {identifier!r} comes back after another. Sort the rows "
                    "by dialogue, or name all the columns that tell dialogues apart, as in "
                    "--column dialogue_id=patient+visit"
                )
            elif stray:
                current.problem = InputError(f"{stray}; that row may belong to this dialogue too")
        elif has_id and not (identifier or is_table or grouping.is_named):
            current.problem = InputError(
                f"{row.place}: {grouping.keys[0]} is missing. Fill it in, or give --column "
                f"dialogue_id={grouping.keys[0]} if such a row continues the dialogue above"
            )
        if isinstance(row, Row):
            has_id, stray = has_id or bool(identifier), None
            if current.problem is None:
                current.add(row, conventions)
        if was_sound and current.problem:
            yield InputError(f"{current.problem} (dialogue {current.id})")
    if current.rows and current.problem is None:
        yield current.outcome(grouping)
