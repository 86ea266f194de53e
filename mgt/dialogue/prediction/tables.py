"""Findings as a column of a data frame, in the kind of frame that was given."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from mgt.dialogue.readers.frames import is_arrow, is_pandas
from mgt.errors import InputError
from mgt.records import Finding

COLUMN = "findings"


class FindingsColumn(list[list[dict[str, Any]]]):
    """A list that tells Arrow its type, which could not be guessed from a batch with no finding."""

    def __arrow_array__(self, type: Any = None) -> Any:
        import pyarrow as pa

        text, number = pa.string(), pa.int64()
        evidence = pa.struct({"turn": number, "start": number, "end": number, "text": text})
        fields = {"term": text, "status": text, "confidence": pa.float64()}
        finding = pa.struct(fields | {"evidence": pa.list_(evidence), "category": text})
        return pa.array(list(self), type or pa.list_(finding))


def column_of(findings: Sequence[Sequence[Finding]]) -> FindingsColumn:
    return FindingsColumn(
        [asdict(f) | {"evidence": list(map(asdict, f.evidence))} for f in row] for row in findings
    )


def with_column(frame: Any, column: FindingsColumn) -> Any:
    if COLUMN in (frame.column_names if hasattr(frame, "column_names") else frame):
        raise InputError(f"there is already a column {COLUMN}; rename it")
    if is_pandas(frame):
        return frame.assign(**{COLUMN: list(column)})
    if is_arrow(frame):
        return frame.append_column(COLUMN, column.__arrow_array__())
    if isinstance(frame, Mapping):
        return {**frame, COLUMN: column}
    return frame.add_column(COLUMN, column.__arrow_array__())


def of_ids(frame: Any, ids: list[str], column: FindingsColumn) -> Any:
    """A new frame of the same kind, with these ids and their findings."""
    if is_pandas(frame) or isinstance(frame, Mapping):
        empty = type(frame)({"id": ids}) if is_pandas(frame) else {"id": ids}
    else:
        empty = (type(frame).from_pydict if is_arrow(frame) else type(frame).from_dict)({"id": ids})
    return with_column(empty, column)
