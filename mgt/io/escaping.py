"""Users' text stays text: in a line of JSON, at a terminal, and in a spreadsheet."""

import json
import re
import unicodedata

# Control characters, and those that turn the direction of the text around.
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def json_line(value: object) -> str:
    # JSON leaves these unescaped, but a terminal obeys them or a reader ends a line at them.
    line = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda m: f"\\u{ord(m[0]):04x}", line) + "\n"


def inert(text: str) -> str:
    """One line that a terminal shows and does not obey."""
    return CONTROL.sub(" ", text)


def encodable(text: str) -> str:
    """Half an emoji, as a cut-off JSON string can hold, could never be written out again."""
    return text.encode(errors="replace").decode()


def as_cell(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    start = unicodedata.normalize("NFKC", cell.lstrip()[:1])
    return f"'{cell}" if start in ("=", "+", "-", "@") or cell[:1] in ("\t", "\r") else cell
