"""Medical text models on lattice attention. Names load on first use, which keeps `mgt` quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mgt.errors import InputError, MgtError
from mgt.records import Dialogue, Evidence, Finding, Mention, Message

if TYPE_CHECKING:
    from mgt.dialogue.prediction.extractor import Extractor
    from mgt.dialogue.readers.dialogues import as_dialogue, read_dialogues
    from mgt.spans.tagger import SpanTagger
    from mgt.text.collator import LatticeCollator
    from mgt.text.lattice import build_lattice
    from mgt.text.lexicon import read_lexicon
    from mgt.text.matching import WordMatcher
    from mgt.text.segmenter import Segmenter

_MODULES = {
    "Extractor": "dialogue.prediction.extractor",
    "LatticeCollator": "text.collator",
    "Segmenter": "text.segmenter",
    "SpanTagger": "spans.tagger",
    "WordMatcher": "text.matching",
    "as_dialogue": "dialogue.readers.dialogues",
    "build_lattice": "text.lattice",
    "read_dialogues": "dialogue.readers.dialogues",
    "read_lexicon": "text.lexicon",
}

__all__ = [
    "Dialogue",
    "Evidence",
    "Extractor",
    "Finding",
    "InputError",
    "LatticeCollator",
    "Mention",
    "Message",
    "MgtError",
    "Segmenter",
    "SpanTagger",
    "WordMatcher",
    "as_dialogue",
    "build_lattice",
    "read_dialogues",
    "read_lexicon",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'mgt' has no attribute {name!r}")
    return getattr(import_module(f"mgt.{_MODULES[name]}"), name)
