"""Whole commands in a new process, start-up included."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import workloads

EXAMPLES = Path(__file__).parent.parent / "examples"
COMMANDS = {
    "mgt --help": ["-m", "mgt", "--help"],
    "import torch": ["-c", "import torch"],
    "import lattice_attn": ["-c", "import lattice_attn"],
    "a first forward and backward, with empty caches": [EXAMPLES / "attention_function.py"],
    "mgt extract, one dialogue": ["-m", "mgt", "extract", EXAMPLES / "consultation.txt"],
}


def python(arguments, **environment):
    subprocess.run(
        [sys.executable, *arguments], check=True, capture_output=True, env=os.environ | environment
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_start_up(name, measure, tmp_path_factory):
    def work():
        cache = (
            {"TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))} if "empty" in name else {}
        )
        python(COMMANDS[name], **cache)

    measure(name, "ours", work, memory=False)


def test_many_dialogues(measure, tmp_path):
    path = tmp_path / "dialogues.jsonl"
    with path.open("w", encoding="utf-8") as file:
        for dialogue in workloads.consultations(10_000, turns=2):
            print(
                json.dumps([{"role": m.role, "content": m.text} for m in dialogue.messages]),
                file=file,
            )
    arguments = ["-m", "mgt", "extract", path, "--format", "jsonl"]
    workload = "mgt extract, 10,000 generated dialogues of two turns"
    measure(workload, "ours", lambda: python(arguments), memory=False, warm=False)
