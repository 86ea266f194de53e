"""Resuming a run that release 0.1.0 began, whose default and shipped models had a decoder."""

import gzip
import json
from pathlib import Path

from mgt.dialogue.model.mgt import MGT
from mgt.training.checkpoint import Checkpoint

SHIPPED_THEN = Path(__file__).with_name("first_release.json.gz")


def is_resuming_from(out: Path) -> bool:
    checkpoint = Checkpoint(out)
    return checkpoint.path.exists() and checkpoint.began_in() == 1


def shipped_then() -> MGT:
    """Its words, terms and settings. Its weights are not needed, as a checkpoint has its own."""
    return MGT.described_by(json.loads(gzip.decompress(SHIPPED_THEN.read_bytes())))
