"""A model folder by its path, or by its name on the Hugging Face Hub."""

import re
from pathlib import Path

from mgt.errors import InputError

HUB_PREFIX = "hf://"
HUB_NAME = re.compile(
    r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>.+))?", re.ASCII
)
MODEL_FILES = ["model.json", "weights-*.safetensors"]


def folder_of(model: str | Path) -> Path:
    """A `Path` is always local. So is `runs/mine` if `runs` exists, lest a typing slip download."""
    name = HUB_NAME.fullmatch(model.removeprefix(HUB_PREFIX)) if isinstance(model, str) else None
    if name is None or (not str(model).startswith(HUB_PREFIX) and Path(name["owner"]).exists()):
        return Path(model)
    import huggingface_hub

    try:
        return Path(
            huggingface_hub.snapshot_download(
                name["repository"], revision=name["revision"], allow_patterns=MODEL_FILES
            )
        )
    except Exception as error:  # its HTTP client's errors pass through, and differ by version
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"{model}: not a model folder here, nor to be had from the Hugging Face Hub: {cause}"
        ) from None
