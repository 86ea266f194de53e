"""The rows of data frames and batches of columns, with no import of their libraries."""

from collections.abc import Iterator, Mapping
from typing import Any

from mgt.errors import InputError


def is_pandas(value: object) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


def is_arrow(value: object) -> bool:
    return hasattr(value, "to_pylist") and hasattr(value, "column_names")


def is_frame(value: object) -> bool:
    """A pandas DataFrame, an Arrow table or a dataset of the `datasets` library."""
    return is_pandas(value) or hasattr(value, "column_names")


def rows_of(frame: Any) -> Iterator[dict[str, Any]]:
    """Each row of a frame, or of a mapping of columns, in plain Python values."""
    if is_pandas(frame):
        if frame.columns.has_duplicates:
            raise InputError("several columns of the data frame have one name; rename them")
        if any(name is not None and name not in frame.columns for name in frame.index.names):
            frame = frame.reset_index()  # an id is often the index
        frame = frame.astype(object).where(frame.notna(), None)
        names, rows = list(frame.columns), frame.itertuples(index=False, name=None)
    elif is_arrow(frame):
        return map(plain, frame.to_pylist())
    elif is_frame(frame):
        if isinstance(frame.column_names, Mapping):
            raise InputError(f"choose one split of the dataset: {', '.join(frame)}")
        return map(plain, frame)
    elif isinstance(frame, Mapping):
        names, columns = list(frame), [frame[name] for name in frame]
        if len({len(column) for column in columns}) > 1:
            raise InputError("the columns of the batch differ in length")
        rows = zip(*columns, strict=True)
    else:
        raise InputError(f"expected a data frame or a batch of columns, got {type(frame).__name__}")
    return (plain(dict(zip(names, row, strict=True))) for row in rows)


def plain(value: Any) -> Any:
    """Lists for arrays, None for NaN, and an int for a float that a missing value made of one."""
    if isinstance(value, str | None):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, float):
        return None if value != value else int(value) if value.is_integer() else value
    return value
