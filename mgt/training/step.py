"""One step's gradients: loading its micro-batches, and their forward and backward passes."""

from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import DataLoader

from mgt.nn.devices import computing_on
from mgt.training import graphs
from mgt.training.parcels import Parcel
from mgt.training.settings import LoopSettings
from mgt.training.stage import EpochSteps

GPU_WORKERS = 4


class StepRunner:
    def __init__(
        self,
        module: nn.Module,
        settings: LoopSettings,
        accelerator: Accelerator,
        device: torch.device,
    ) -> None:
        self._settings, self._accelerator, self._device = settings, accelerator, device
        self._module = accelerator.prepare_model(module, device_placement=False)
        self._graphed = None
        if self._suits_a_graph():
            weights: list[Tensor] = [p for p in module.parameters() if p.requires_grad]
            self._graphed = graphs.GraphedPasses(
                self._losses, weights, settings.batch_tokens, device
            )

    def load(self, steps: EpochSteps, numbers: Iterable[int]) -> Iterable[Any]:
        on_gpu, workers = self._device.type == "cuda", self._settings.workers
        workers = GPU_WORKERS * on_gpu if workers is None else workers
        if not (workers or on_gpu):
            return (steps[number] for number in numbers)
        pack = partial(Parcel.of, backend="triton" if on_gpu else "torch")
        return DataLoader(
            steps, None, sampler=numbers, num_workers=workers, collate_fn=pack, pin_memory=on_gpu
        )

    def accumulate(self, step: Any) -> dict[str, Tensor]:
        """Add up one step's gradients, each loss divided by its count over all processes."""
        accelerator, device = self._accelerator, self._device
        if isinstance(step, Parcel):
            step = (step if self._graphed else step.to(device)).open()  # a graph pads on the host
        batches, counted = step
        counts: Counter[str] = Counter()
        for batch in batches:
            counts.update(batch.counts)
        own = torch.tensor([float(count * counted) for count in counts.values()])
        if (
            self._graphed
            and (losses := self._graphed.run(batches[0], 1 / own.clamp(min=1))) is not None
        ):
            return dict(zip(counts, losses, strict=True))
        totals = accelerator.reduce(own.to(device, non_blocking=True), "sum")
        # DDP averages the gradients, and here they must add up.
        factors = accelerator.num_processes * counted / totals.clamp(min=1)
        sums = torch.zeros_like(factors)
        for batch in batches:
            with nullcontext() if batch is batches[-1] else accelerator.no_sync(self._module):
                losses = self._losses(batch.to(device), factors)
                accelerator.backward(losses.sum())
            sums += losses.detach()
        return dict(zip(counts, sums, strict=True))

    def _losses(self, batch: Any, factors: Tensor) -> Tensor:
        with computing_on(self._device, self._settings.precision):
            losses = self._module(batch)
        return torch.stack([losses[name].float() for name in batch.counts]) * factors

    def _suits_a_graph(self) -> bool:
        settings = self._settings
        return (
            settings.cuda_graphs
            and graphs.can_record(self._device)
            and self._accelerator.num_processes == settings.accumulate == 1
            and settings.batch_tokens <= graphs.MOST_TOKENS
            and not (settings.compile or settings.activation_checkpointing)
            and not torch.are_deterministic_algorithms_enabled()
        )
