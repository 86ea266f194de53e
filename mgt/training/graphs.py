"""Forward and backward passes as a CUDA graph, since a small model waits on its launches."""

import logging
from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

import torch
from torch import Tensor

from mgt.nn.batching import Room
from mgt.training.parcels import Parcel

log = logging.getLogger(__name__)

MOST_TOKENS = 65_536  # a larger step keeps the GPU busy by itself

Result = TypeVar("Result")


@runtime_checkable
class Paddable(Protocol):
    """A batch whose losses and gradients stay the same under padding."""

    @property
    def tokens(self) -> int: ...

    def padded(self, room: Room) -> Self: ...


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


def record(work: Callable[[], Result], device: torch.device) -> tuple[Result, Callable[[], None]]:
    """What `work` returns, and a function that fills those same tensors anew."""
    with torch.cuda.device(device):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            work()  # which compiles the kernels
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # The loader's thread goes on pinning memory meanwhile.
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            result = work()
    return result, graph.replay


class GraphedPasses:
    """`losses(batch, factors)` gives the weighted losses. It is recorded again as batches grow."""

    def __init__(
        self,
        losses: Callable[[Any, Tensor], Tensor],
        weights: list[Tensor],
        tokens: int,
        device: torch.device,
    ) -> None:
        self._losses, self._weights, self._device = losses, weights, device
        self._room, self._failed = Room(tokens), False
        self._recorded: (
            tuple[Tensor, Tensor, tuple[Tensor | None, ...], Callable[[], None]] | None
        ) = None

    def run(self, batch: Any, factors: Tensor) -> Tensor | None:
        """Set the gradients and return the losses. None is for a batch that it cannot take."""
        if self._failed or not isinstance(batch, Paddable) or batch.tokens > self._room.tokens:
            return None
        sizes = dict(self._room.sizes)
        parcel = Parcel.of((batch.padded(self._room), factors), "triton")
        if self._recorded is None or self._room.sizes != sizes:
            try:
                self._record(parcel.to(self._device))
            except RuntimeError as error:
                log.warning(
                    "no CUDA graph could be recorded (cuda_graphs=false skips it): %s", error
                )
                self._failed = True
                return None
        assert self._recorded is not None
        inputs, losses, gradients, replay = self._recorded
        inputs.copy_(parcel.pin_memory().data if inputs.is_cuda else parcel.data, non_blocking=True)
        replay()
        for weight, gradient in zip(self._weights, gradients, strict=True):
            weight.grad = gradient
        return losses.clone()

    def _record(self, parcel: Parcel) -> None:
        self._recorded, arguments = None, parcel.open()  # the last graph's memory goes first

        def work() -> tuple[Tensor, tuple[Tensor | None, ...]]:
            losses = self._losses(*arguments)
            found = torch.autograd.grad(losses.sum(), self._weights, allow_unused=True)
            # The fused optimiser needs each gradient laid out as its weight is.
            return losses.detach(), tuple(None if x is None else x.contiguous() for x in found)

        (losses, gradients), replay = record(work, self._device)
        self._recorded = parcel.data, losses, gradients, replay
