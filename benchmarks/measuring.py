"""The device under test, and time and peak memory on it."""

import os
import platform
import re
from itertools import accumulate
from pathlib import Path
from time import perf_counter

import torch
from torch.profiler import ProfilerActivity, profile

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
REHEARSAL = os.environ.get("MGT_REHEARSAL")  # a scratch folder, which `benchmarks.gpu` sets
TURNS, TURN_SECONDS = (1, 1e-9) if REHEARSAL else (8, 0.05 if ON_GPU else 0.2)
MOST_SECONDS = 5  # after which slow work stops, once it has run three times
PROFILED_CALLS = 3


def sized(gpu, cpu, toy):
    return toy if REHEARSAL else gpu if ON_GPU else cpu


def hardware():
    if REHEARSAL:
        return "Rehearsal GPU"
    if ON_GPU:
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.machine()
    return f"{name} with {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} cores"


def seconds_in_turns(works, once=False):
    """For each of `works`, the time of each call. They take turns, so drift hits all alike."""
    if once:
        return {name: [_seconds(work)] for name, work in works.items()}
    for work in works.values():
        work()  # it may compile
    times = {name: [] for name in works}
    for _ in range(TURNS):
        for name, own in times.items():
            stop = sum(own) + TURN_SECONDS
            while sum(own) < stop and (len(own) < 3 or sum(own) < MOST_SECONDS):
                own.append(_seconds(works[name]))
    return times


def device_seconds(work):
    """How long the GPU's kernels and copies take for a call, without the gaps between them."""
    kind = "CUDA" if ON_GPU else "CPU"  # the latter only in a rehearsal
    with profile(activities=[getattr(ProfilerActivity, kind)]) as profiler:
        for _ in range(PROFILED_CALLS):
            _seconds(work)
    events = (e for e in profiler.profiler.kineto_results.events() if not e.is_user_annotation())
    return (
        sum(e.duration_ns() for e in events if e.device_type().name == kind) / PROFILED_CALLS / 1e9
    )


def _seconds(work):
    """Until the device is done, so host time counts."""
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    wait()
    began = perf_counter()
    work()
    wait()
    return perf_counter() - began


def peak_bytes(work):
    """The most memory that tensors made by `work` take at one time."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
