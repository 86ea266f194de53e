"""One step's gradients: loading its micro-batches, and their forward and backward passes."""

from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import DataLoader

from mgt.nn.devices import computing_on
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
        self.settings, self.accelerator, self.device = settings, accelerator, device
        self._module = accelerator.prepare_model(module, device_placement=False)

    def load(self, steps: EpochSteps, numbers: Iterable[int]) -> Iterable[Any]:
        on_gpu, workers = self.device.type == "cuda", self.settings.workers
        workers = GPU_WORKERS * on_gpu if workers is None else workers
        return DataLoader(steps, None, sampler=numbers, num_workers=workers, pin_memory=on_gpu)

    def accumulate(self, step: Any) -> dict[str, Tensor]:
        """Add up one step's gradients, each loss divided by its count over all processes."""
        accelerator, module, (batches, counted) = self.accelerator, self._module, step
        counts: Counter[str] = Counter()
        for batch in batches:
            counts.update(batch.counts)
        own = torch.tensor([float(count * counted) for count in counts.values()])
        totals = accelerator.reduce(own.to(self.device, non_blocking=True), "sum")
        # DDP averages the gradients, and here they must add up.
        factors = accelerator.num_processes * counted / totals.clamp(min=1)
        sums = torch.zeros_like(factors)
        for batch in batches:
            with nullcontext() if batch is batches[-1] else accelerator.no_sync(module):
                with computing_on(self.device, self.settings.precision):
                    losses = module(batch.to(self.device, non_blocking=True))
                weighted = torch.stack([losses[name].float() for name in counts]) * factors
                accelerator.backward(weighted.sum())
            sums += weighted.detach()
        return dict(zip(counts, sums, strict=True))
