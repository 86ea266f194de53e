"""Compile the kernels for a GPU without having one, and print what each needs.

    python -m benchmarks.compile_report [--target 90] [--dtype bfloat16] [--dim 64] [--json]

Arguments come from the real launcher, so Triton specialises them exactly as it would on a GPU.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks import lattices
from lattice_attn.backends.fused import launcher


@contextmanager
def compiling_for(capability: int) -> Iterator[dict[str, list[Any]]]:
    """While this is open a launch only compiles. It yields each kernel's variants by name."""
    compiled: dict[str, list[Any]] = {}

    def compile_only(self: Any, kernel: Any, units: int, setting: Any, *rest: Any) -> None:
        arguments = *self._leading, *rest, setting.shape
        variant = kernel.warmup(*arguments, grid=(1,), **setting.options)
        variants = compiled.setdefault(f"{kernel.module.split('.')[-1]}.{kernel.__name__}", [])
        if variant not in variants:
            variants.append(variant)

    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = capability  # Triton keeps a cache for each device
    driver.get_active_torch_device.return_value = torch.device("cpu")
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(launcher.Launcher, "run", compile_only),
    ):
        yield compiled


def resources(kernel: Any) -> dict[str, int]:
    tools = triton.knobs.nvidia
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", cubin], text=True)
        listing = subprocess.check_output(
            [tools.nvdisasm.path, "-c", cubin], text=True, stderr=subprocess.DEVNULL
        )
    used = dict(re.findall(r"(REG|STACK):(\d+)", usage))
    opcodes = Counter(re.findall(r"\*/\s+(?:@!?U?P\d\s+)?([A-Z][A-Z0-9]*)", listing))
    return {
        "registers": int(used["REG"]),
        "stack": int(used["STACK"]),
        "shared": kernel.metadata.shared,
        "instructions": opcodes.total(),
        "shuffles": opcodes["SHFL"],
        "barriers": opcodes["BAR"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=int, default=90, help="compute capability, such as 86")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--mask", default="hierarchical")
    parser.add_argument("--position", default="absmin")
    parser.add_argument("--causal", action="store_true")
    parser.add_argument("--window", type=int)
    parser.add_argument("--max-distance", type=int)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    torch.use_deterministic_algorithms(given.deterministic)
    limits = {name: getattr(given, name) for name in ("causal", "window", "max_distance")}
    layout = lattices.dialogues(2048).layout(given.mask, given.position, **limits)
    with compiling_for(given.target) as compiled:
        inputs, d_out = lattices.inputs_for(layout, given.dim, getattr(torch, given.dtype))
        inputs[4:] = (bias.float() for bias in inputs[4:])  # as under autocast
        lattices.both_passes(layout, inputs, d_out, dropout_p=given.dropout, backend="triton")
    report = {name: resources(kernel) for name, (kernel,) in compiled.items()}
    if given.json:
        print(json.dumps(report))
        return
    for name, row in report.items():
        print(f"{name:24}", *(f"{key} {value:<6}" for key, value in row.items()))


if __name__ == "__main__":
    main()
