"""One form for text that can be typed in many: simplified, half-width and without spaces."""

import unicodedata
from functools import cache
from typing import Any

from mgt.text.lexicon import normalise

# A line end parts two clauses. OpenCC takes 么 for Taiwan's form of another character.
_KEPT_APART = {"\n": ",", "么": "么"}


class _Forms(dict[int, str]):
    """Each character is converted by itself, so that offsets can be traced back."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        form = _KEPT_APART.get(character) or "".join(
            _simplifier().convert(part) if unicodedata.category(part) == "Lo" else part
            for part in unicodedata.normalize("NFKC", character)
            if not part.isspace() and unicodedata.category(part) not in ("Cc", "Cf", "Mn")
        )
        self[code] = form
        return form


_FORMS = _Forms()


def plain(text: str) -> str:
    return text.translate(_FORMS)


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
