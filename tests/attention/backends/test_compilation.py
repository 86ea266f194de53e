"""The kernels assemble for real GPUs, and fit their shared memory. This needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.attention.cases import needs_triton

pytestmark = needs_triton

CONSUMER_SHARED_MEMORY = 101_376


def compiled(*arguments):
    # A process of its own, since kernels that were defined for the interpreter cannot compile.
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    root = Path(__file__).parents[3]
    return json.loads(
        subprocess.check_output([sys.executable, *arguments], env=environment, cwd=root)
    )


@pytest.mark.parametrize(
    "options",
    [
        "--target 90",
        "--target 80 --dtype float16 --dim 20 --position fourpos --mask interlace",
        "--target 86 --dropout 0.1 --deterministic --causal --window 9 --max-distance 5",
        "--target 86 --dim 128 --dropout 0.1 --deterministic",
        "--target 86 --dim 80 --dtype float32 --dropout 0.1",
    ],
)
def test_every_kernel_compiles_and_fits(options):
    report = compiled("-m", "benchmarks.compile_report", "--json", *options.split())
    assert len(report) == 7
    assert max(kernel["shared"] for kernel in report.values()) <= CONSUMER_SHARED_MEMORY
    # Thousands of shuffles would mean that a gather no longer goes through shared memory.
    assert max(kernel["shuffles"] for kernel in report.values()) < 400
