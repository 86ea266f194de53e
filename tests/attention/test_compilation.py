"""The kernels compile for real GPUs, fit their shared memory, and launch. This needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.attention.cases import needs_triton

pytestmark = needs_triton

CONSUMER_SHARED_MEMORY = 101_376


def compiled(*arguments, **variables):
    # A process of its own, since kernels that were defined for the interpreter cannot compile.
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    root = Path(__file__).parents[2]
    return json.loads(
        subprocess.check_output([sys.executable, *arguments], env=environment | variables, cwd=root)
    )


@pytest.mark.parametrize(
    "options",
    [
        "--target 90",
        "--target 80 --dtype float16 --dim 20 --position fourpos --mask interlace",
        "--target 86 --dropout 0.1 --deterministic --mask adjacent",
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


def test_new_batch_shapes_compile_nothing():
    program = """
import torch
from benchmarks import workloads
from benchmarks.compile_report import compiling_for, forward_and_backward
with compiling_for(90) as compiled:
    for tokens in (1, 2, 16, 17, 64, 1000, 4096, 50_001):
        forward_and_backward(workloads.dialogues(tokens).layout(), torch.bfloat16, 4, 64)
print([len(variants) for variants in compiled.values()])
"""
    assert compiled("-c", program) == [1] * 7


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests launch on the real driver")
def test_each_launch_gives_the_driver_tritons_variant_and_every_argument(tmp_path):
    source, library = Path(__file__).with_name("fake_driver.c"), tmp_path / "libcuda.so.1"
    subprocess.check_call(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library]
    )
    (tmp_path / "libcuda.so").symlink_to(library)
    folders = dict.fromkeys(
        ["LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"], str(tmp_path)
    )
    assert compiled("-m", "tests.attention.fake_launches", **folders) == 2 * (3 * 7 + 4 * 2)
