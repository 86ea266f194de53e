"""One form for text that can be typed in many: simplified, half-width and without spaces."""

import re
import unicodedata
from functools import cache
from typing import Any

from mgt.text.lexicon import normalise

# A line end parts two clauses. The others are where OpenCC errs on a character by itself.
_EXCEPTIONS = {"\n": ",", "么": "么", "瞭": "了", "衞": "卫"}
_AGAIN = re.compile("(?<=[反回答重])覆|覆(?=[查诊发])")  # simplified text keeps 覆 only for "cover"


class _Forms(dict[int, str]):
    """Each character is converted by itself, so that offsets can be traced back."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        form = _EXCEPTIONS.get(character) or "".join(
            _simplifier().convert(part) if unicodedata.category(part) == "Lo" else part
            for part in unicodedata.normalize("NFKC", character)
            if not part.isspace() and unicodedata.category(part) not in ("Cc", "Cf", "Mn")
        )
        self[code] = form
        return form


_FORMS = _Forms()


def plain(text: str) -> str:
    return _AGAIN.sub("复", text.translate(_FORMS))


def origins(text: str) -> list[int]:
    """For each character of `plain(text)`, where it comes from in `text`."""
    return [place for place, character in enumerate(text) for _ in _FORMS[ord(character)]]


def name_key(name: str) -> str:
    """What all ways to type a name have in common."""
    return normalise(plain(name))


@cache
def _simplifier() -> Any:
    from opencc import OpenCC

    return OpenCC("tw2s")
