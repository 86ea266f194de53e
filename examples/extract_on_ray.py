"""Findings from Parquet to Parquet, on as many machines as a Ray cluster has.

    pip install ".[ray]"
    python examples/extract_on_ray.py visits.parquet findings --workers 2

Each row of the input is a dialogue, in a column `messages` or `text`. The output has the same rows,
in any order, with a column `findings`. With --address, every machine must see both paths.
"""

import argparse
import os
from pathlib import Path
from unittest import mock

import mgt


def start_on_this_machine(cpus: int) -> None:
    """A cluster that listens only on 127.0.0.1 and contacts nothing else. Call it before
    importing Ray, which reads these variables as it loads."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: use the loopback address
    import ray

    # Even with no dashboard, Ray starts its server, which asks metadata services for the cloud's
    # name. No option turns that off.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init("local", num_cpus=cpus, include_dashboard=False, _node_ip_address="127.0.0.1")


def extract(
    source: Path,
    target: Path,
    workers: int,
    model: str | None = None,
    gpus: float = 0,
    extractor: type = mgt.Extractor,
) -> None:
    import ray

    partial = target.resolve().with_name(f"{target.name}.partial")
    if taken := [path for path in (target, partial) if path.exists()]:
        raise SystemExit(f"{taken[0]} exists; remove it, or choose another folder")
    # Ray restarts a worker that dies, and hands its batches out again.
    ray.data.read_parquet(str(source.resolve()), override_num_blocks=4 * workers).map_batches(
        extractor,
        fn_constructor_kwargs={"model": model},
        batch_format="pyarrow",
        batch_size=256,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=1,
        num_gpus=gpus,
    ).write_parquet(str(partial))
    partial.rename(target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="a Parquet file, or a folder of them")
    parser.add_argument("target", type=Path, help="a new folder")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpus", type=float, default=0, help="for each worker")
    parser.add_argument("--model", help="a Hub name, or a folder that every machine sees")
    parser.add_argument("--address", help="of a running cluster; without it, one is started here")
    options = parser.parse_args()
    if options.address:
        import ray

        ray.init(options.address)
    else:
        start_on_this_machine(options.workers + 1)  # one more reads and writes
    extract(options.source, options.target, options.workers, options.model, options.gpus)
