"""Users' text stays text: in a line of JSON, at a terminal, and in a spreadsheet."""

import json
import re
import unicodedata
from typing import TextIO

from rich.text import Text

CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def write_json_line(value: object, stream: TextIO) -> None:
    # Some readers end a line at these three, which JSON itself leaves unescaped.
    line = re.sub(
        "[\x85\u2028\u2029]", lambda m: f"\\u{ord(m[0]):04x}", json.dumps(value, ensure_ascii=False)
    )
    print(line, file=stream, flush=True)


def inert(text: str, style: str = "") -> Text:
    """Neither markup nor a terminal's escape sequence."""
    return Text(CONTROL.sub(" ", text), style, overflow="fold")


def as_cell(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    start = unicodedata.normalize("NFKC", cell.lstrip()[:1])
    return f"'{cell}" if start in ("=", "+", "-", "@") or cell[:1] in ("\t", "\r") else cell
