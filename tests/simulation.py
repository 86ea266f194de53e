"""Where tests marked `simulated` run.

Triton chooses between compiling and interpreting as it is imported, and without a GPU the other
tests have it interpret. So these run in a second process, which stays for all of them.
"""

import importlib.util
import multiprocessing
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from functools import cache


@cache
def why_not():
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", "-xc++", "-"]
    try:
        subprocess.run(command, input=b"#include <ranges>", check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return f"the simulator needs a C++20 compiler, and {command[0]} is not one"
    return ""


def call(test, **arguments):
    _process().submit(_seeded, test, arguments).result()


@cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _without_gpu_or_interpreter)


def _without_gpu_or_interpreter():
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _seeded(test, arguments):
    import pytest
    import torch

    torch.manual_seed(0)
    try:
        test(**arguments)
    except pytest.fail.Exception as failure:  # which cannot be pickled
        raise AssertionError(failure.msg) from failure
