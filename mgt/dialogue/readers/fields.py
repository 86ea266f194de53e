"""The names that users give their columns and JSON keys."""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from mgt.errors import InputError

# Where a record has two names for one field, the earlier name here is the one that is read.
SYNONYMS = {
    "dialogue": "dialogue dialogueid dialog dialogid conversationid chatid sessionid visitid "
    "consultationid 对话 对话id 对话编号 会话id",
    "id": "id 编号 customid",
    "visit": "visit visitno visitnumber encounter encounterid consultation session case caseid "
    "threadid 就诊号 就诊id 就诊编号 就诊流水号 问诊号 问诊id 问诊编号 咨询编号 会话编号 门诊号 "
    "住院号 病例号 病例编号 病例id 订单号",
    "patient": "patientid patientno mrn subjectid 患者id 患者编号 患者号 病人id 病人编号 病历号 "
    "病案号 patientname 患者姓名 病人姓名",
    "messages": "messages turns conversation conversations",
    "role": "role speaker 角色 说话人 发言人 sender 发送者 发送方 发送人 身份 from",
    "content": "content text message utterance sentence transcript 内容 文本 消息内容 对话内容 "
    "消息 发言内容 value",
    "labels": "labels findings",
    "term": "term 术语 症状",
    "status": "status 状态",
    "spans": "spans",
    "windows": "windows",
    "start": "start",
    "end": "end",
    "category": "category",
}
_RANKED = {
    name: (field, rank)
    for field, names in SYNONYMS.items()
    for rank, name in enumerate(names.split())
}
ID_FIELDS = ("dialogue", "id", "visit", "patient")
NAMEABLE = ("dialogue", "role", "content", "messages", "term", "status")
NO_COLUMN = "none"


class Keys(NamedTuple):
    """What the keys of a record stand for."""

    of: dict[str, str]  # the key that holds each field
    spare: tuple[str, ...]  # second names for a field
    unknown: tuple[str, ...]


@lru_cache(1024)
def plain_key(name: object) -> str:
    return re.sub(r"[\s_\-*:\u200b\ufeff]", "", unicodedata.normalize("NFKC", str(name)).casefold())


def field_of(name: object) -> str | None:
    return _RANKED.get(plain_key(name), (None,))[0]


class Columns:
    """The usual names, and those in `mapping`, such as {"speaker": "发送方"}."""

    def __init__(self, mapping: Mapping[str, str] | None = None) -> None:
        self.named: dict[str, str] = {}
        for given, name in (mapping or {}).items():
            field = "dialogue" if field_of(given) in ID_FIELDS else field_of(given)
            if field is None or field not in NAMEABLE:
                raise InputError(
                    f"column {given}={name}: the fields are dialogue_id, speaker, text, messages, "
                    "term and status"
                )
            self.named[field] = name
        self._named_ids = self.named.pop("dialogue", None)
        self.names_ids = self._named_ids is not None
        self._ranked = _RANKED | {plain_key(name): (f, -1) for f, name in self.named.items()}
        self.keys = lru_cache(256)(self._keys)

    def id_keys(self, names: tuple[str, ...], place: str) -> list[str] | None:
        """The keys that the user named as the dialogue's id, or None if that is left open."""
        if self._named_ids is None:
            return None
        wanted = [] if self._named_ids == NO_COLUMN else self._named_ids.split("+")
        present = {plain_key(name): name for name in names}
        for name in wanted:
            if plain_key(name) not in present:
                raise InputError(
                    f"{place}: has no column {name}, only {', '.join(map(str, names))}"
                )
        return [present[plain_key(name)] for name in wanted]

    def _keys(self, names: tuple[str, ...]) -> Keys:
        known = {n: self._ranked[plain_key(n)] for n in names if plain_key(n) in self._ranked}
        of: dict[str, str] = {}
        for name in sorted(known, key=known.__getitem__):
            of.setdefault(known[name][0], name)
        spare = tuple(name for name in known if name not in of.values())
        return Keys(of, spare, tuple(name for name in names if name not in known))
