"""A run's folder: whether the run may write there, and what in it is the run's own."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from mgt.errors import InputError
from mgt.io.model_folder import DESCRIPTION, stored_description
from mgt.io.writing import locked, remove_drafts, replacing
from mgt.training.checkpoint import FORMAT_VERSION, Checkpoint, change_from

# TensorBoard's own name for a file, and then the suffix that this program asks it to add.
CURVE_SUFFIX = ".mgt"
CURVE_FILES = f"events.out.tfevents.*{CURVE_SUFFIX}"


class RunFolder:
    """`training/.mgt-run` is empty while a run is under way, and then says which run finished."""

    def __init__(self, out: Path, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise InputError("give --resume or --overwrite, not both")
        if out.exists() and not out.is_dir():
            raise InputError(f"{out} is a file; --out takes a folder")
        self.out, self._resume, self._overwrite = out, resume, overwrite
        self.checkpoint, self.curves = Checkpoint(out), out / "training" / "curves"
        self._record = out / "training" / ".mgt-run"
        self.is_resuming = False
        self.began_in = FORMAT_VERSION  # the checkpoint format of the release that began the run
        self._finished: dict[str, Any] | None = None

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.out / ".mgt-lock", self.out)

    def look(self) -> None:
        """Refuse a folder that holds something which the run was not told to replace or resume."""
        out, model = self.out, stored_description(self.out)
        unfinished = self.checkpoint.path.exists()
        if unfinished and not (self._resume or self._overwrite):
            raise InputError(f"{out} holds an unfinished run: add --resume, or --overwrite")
        if model and not (self._resume or self._overwrite):
            raise InputError(f"{out} holds a model: choose another folder, or add --overwrite")
        self.is_resuming = self._resume and unfinished
        if self.is_resuming:
            self.began_in = self.checkpoint.began_in()
        record = self._record.read_bytes() if self._record.exists() else None
        if self._resume and model and not unfinished and record != b"":
            self._finished = model.get("settings", {})
            with suppress(ValueError, KeyError):  # format 1 left no record, only the settings
                stored = json.loads(record or b"")
                self._finished, self.began_in = stored["identity"], stored["began_in"]

    def is_finished(self, identity: Mapping[str, Any]) -> bool:
        """Whether the model in the folder is the result of this very run."""
        if self._finished is not None and (change := change_from(self._finished, identity)):
            raise InputError(
                f"cannot resume: {self.out} holds the finished model of a run with {change}. "
                "Choose another folder, or replace it with --overwrite"
            )
        return self._finished is not None

    def begin(self) -> None:
        """From here on, a model in the folder is not taken for this run's result."""
        for path in (self.checkpoint.path, self.out / DESCRIPTION, self._record):
            remove_drafts(path)
        with replacing(self._record):
            pass
        if not self.is_resuming:
            for path in (self.checkpoint.path, *self.curves.glob(CURVE_FILES)):
                path.unlink(missing_ok=True)

    def finish(self, identity: Mapping[str, Any]) -> None:
        with replacing(self._record) as draft:
            draft.write_text(json.dumps({"identity": identity, "began_in": self.began_in}), "ascii")
        self.checkpoint.path.unlink()
