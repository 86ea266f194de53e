"""Count what the compiled kernels do, forward with backward, in the simulator. It needs no GPU.

    python -m benchmarks.counters [WORKLOAD...] [--corpus FILE] [--lines 20] [--record]

Counts are for each token, on sm90 in bf16 with 4 heads of 64, u and v. They are not times.
"""

import argparse
import json
from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

import torch
import triton

import ptxsim
from benchmarks import lattices, results

HEADS = 4


class Workload(NamedTuple):
    tokens: int = 8192
    mask: str = "full"
    sample_tokens: int = 0
    limits: dict | None = None
    table: bool = True
    heads: int = HEADS  # every head does the same, so a long workload simulates one


WORKLOADS = {
    **{mask: Workload(mask=mask) for mask in ("hierarchical", "adjacent", "interlace")},
    "full512": Workload(4096, sample_tokens=512),
    "full4096": Workload(4096, sample_tokens=4096, heads=1),
    "causal4096": Workload(4096, sample_tokens=4096, limits={"causal": True}, heads=1),
    "clipped4096": Workload(4096, sample_tokens=4096, limits={"max_distance": 64}, heads=1),
    "no_table4096": Workload(4096, sample_tokens=4096, table=False, heads=1),
}


def launches_of(workload, corpus):
    if workload.sample_tokens:
        spans = lattices.fixed_samples(workload.tokens, workload.sample_tokens, corpus)
    else:
        spans = lattices.dialogues(workload.tokens, corpus)
    layout = spans.layout(workload.mask, **workload.limits or {})
    inputs, d_out = lattices.inputs_for(layout, 64, torch.bfloat16, heads=workload.heads)
    inputs[4:] = (bias.float() for bias in inputs[4:])  # as under autocast
    if not workload.table:
        inputs[3] = inputs[5] = None
    with ptxsim.device(90) as run:
        lattices.both_passes(layout, inputs, d_out, backend="triton")
    return run.launches


def name_of(launch):
    is_link = any("links.py" in line for row in launch.profile for line in row[0].stack)
    return "links " * is_link + launch.name.removesuffix("_kernel")


def summary(counts, factor):
    wavefronts = counts["shared_load_wavefronts"] + counts["shared_store_wavefronts"]
    values = {
        "instructions": counts["instructions"],
        "shared wavefronts": wavefronts,
        "barriers": counts["barrier"],
        "global sectors": sum(n for name, n in counts.items() if name.endswith("sectors")),
    }
    return {name: round(value * factor, 1) for name, value in values.items()}


def by_line(launch, factor, most):
    profiles = defaultdict(list)
    for row in launch.profile:
        own = [line for line in row[0].stack if not line.startswith("standard.py")]
        profiles[own[0] if own else "?"].append(row)
    lines = {
        line: summary(replace(launch, profile=rows).counters(), factor)
        for line, rows in profiles.items()
    }
    return dict(sorted(lines.items(), key=lambda item: -item[1]["instructions"])[:most])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--corpus", help="dialogues to take the turns from")
    parser.add_argument("--lines", type=int, default=0, help="list each kernel's dearest lines")
    parser.add_argument("--record", action="store_true", help="store them in benchmarks/results")
    given = parser.parse_args()
    if unknown := set(given.workloads) - WORKLOADS.keys():
        parser.error(f"no workload {', '.join(unknown)}: choose from {', '.join(WORKLOADS)}")
    path = results.FOLDER / "counters-sm90.json"
    for name in given.workloads or WORKLOADS:
        workload = WORKLOADS[name]
        launches, factor = (
            launches_of(workload, given.corpus),
            HEADS / workload.heads / workload.tokens,
        )
        counts = {name_of(launch): launch.counters() for launch in launches}
        counts["all"] = sum(counts.values(), Counter())
        rows = {kernel: summary(own, factor) for kernel, own in counts.items()}
        print(results.counts(name, rows), end="\n\n")
        for launch in launches if given.lines else ():
            print(results.counts(name_of(launch), by_line(launch, factor, given.lines)), end="\n\n")
        if given.record:
            stored = json.loads(path.read_text()) if path.exists() else {}
            facts = {"source": results.source_name(given.corpus), "triton": triton.__version__}
            path.write_text(json.dumps(stored | {name: facts | {"kernels": rows}}, indent=1) + "\n")


if __name__ == "__main__":
    main()
