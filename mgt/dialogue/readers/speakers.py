"""Who is speaking."""

import logging
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import cast

from mgt.errors import InputError
from mgt.records import Role

log = logging.getLogger(__name__)

NAMES = {
    "doctor": "医生 大夫 医师 醫生 醫師 d dr doctor physician assistant gpt",
    "patient": "患者 病人 家长 家属 家長 家屬 p pt patient parent user human",
    "ignored": "system developer tool function function_call observation",
}
TEXT = "text"  # in a transcript: not a speaker, but the start of a wrapped line
ANY = "*"  # stands for every name that is not known otherwise
MEANINGS = (*NAMES, TEXT)


class Speakers:
    """The usual names, and the user's own in `mapping`."""

    def __init__(self, mapping: Mapping[str, str] | None = None) -> None:
        self._meanings = {name: role for role, names in NAMES.items() for name in names.split()}
        for name, meaning in (mapping or {}).items():
            own = meaning if meaning in MEANINGS else self.meaning(meaning)
            if own is None:
                raise InputError(f"speaker {name}={meaning}: map it to {', '.join(MEANINGS)}")
            self._meanings[_plain(name) or name] = own
        self.others = self._meanings.pop(ANY, None)
        self._reported: set[str] = set()

    def meaning(self, name: str) -> str | None:
        return self._meanings.get(name) or self._meanings.get(_plain(name[:200]))

    def role(self, name: str, place: str, hint: str = "") -> Role:
        meaning = self.meaning(name) or (self.others if name.strip() else None)
        if meaning not in NAMES:
            if not name.strip():
                raise InputError(f"{place}: the speaker is missing")
            raise InputError(
                f"{place}: unknown speaker {name!r}. Map it with --speaker '{name}=doctor' or "
                f"'{name}=patient' (in Python: speakers={{{name!r}: 'doctor'}}){hint}"
            )
        if meaning == "ignored" and name not in self._reported:
            self._reported.add(name)
            log.warning("%s: messages from %r are not read", place, name)
        return cast(Role, meaning)


@lru_cache(1024)
def _plain(name: str) -> str:
    visible = (c for c in unicodedata.normalize("NFKC", name) if unicodedata.category(c) != "Cf")
    return "".join(visible).casefold().strip(' \t.*[]【】()<>"-').replace(" ", "")
