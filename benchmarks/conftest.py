"""`pytest benchmarks` measures, then prints one table for each file."""

import time

import pytest
import torch

from benchmarks import results
from benchmarks.measuring import finished, hardware, peak_bytes

SECONDS_EACH = 1.0
ROWS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--corpus", help="dialogues to take the turns from, in any supported format")
    parser.addoption("--span-model", help="a folder from `mgt spans train`")
    parser.addoption("--reports", help="reports for that model to read")
    parser.addoption("--record", action="store_true", help="store the rows in benchmarks/results")


def pytest_configure(config):
    config.stash[ROWS] = []
    config.option.benchmark_quiet = True  # the table below takes the place of the plugin's own


@pytest.fixture
def corpus(request):
    return request.config.getoption("--corpus")


@pytest.fixture
def measure(benchmark, request):
    """Time `work`, whose one call does `units` of what the workload's name counts."""

    def run(workload, contender, work, units=1, memory=True, rival=True, warm=True, **facts):
        work, seconds = finished(work), float("inf")
        for _ in range(2 * warm):  # the first call may compile, so the second sets the pace
            if seconds == float("inf") or seconds < 10 * SECONDS_EACH or "compiled" in contender:
                began = time.perf_counter()
                work()
                seconds = time.perf_counter() - began
        rounds = min(max(int(SECONDS_EACH / seconds), 3 if seconds < 3 else 1), 200)
        benchmark.pedantic(work, rounds=rounds)
        row = {
            "suite": request.module.__name__.rpartition("test_")[2],
            "workload": workload,
            "contender": contender,
            "rival": rival,
            "ms": round(1000 * benchmark.stats.stats.median / units, 3),
            "mib": round(peak_bytes(work) / 2**20, 1) if memory else None,
            "torch": torch.__version__,
            **facts,
        }
        benchmark.extra_info.update(row)
        request.config.stash[ROWS].append(row)

    return run


def pytest_terminal_summary(terminalreporter, config):
    rows = config.stash[ROWS]
    for suite in dict.fromkeys(row["suite"] for row in rows):
        terminalreporter.section(f"{suite}: {hardware()}")
        terminalreporter.write_line(results.table([row for row in rows if row["suite"] == suite]))
    if rows and config.getoption("--record"):
        terminalreporter.write_line(f"recorded in {results.record(hardware(), rows)}")
