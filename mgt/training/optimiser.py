"""AdamW with its schedule, and a running average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from mgt.training.settings import LoopSettings
from mgt.training.stage import Stage


class Optimiser:
    def __init__(self, stage: Stage, settings: LoopSettings) -> None:
        self._settings = settings
        self._weights = {n: p for n, p in stage.module.named_parameters() if p.requires_grad}
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, weight in self._weights.items():
            rates = (rate for prefix, rate in stage.rates.items() if name.startswith(prefix))
            decay = settings.weight_decay if weight.ndim > 1 else 0.0
            groups.setdefault((next(rates, stage.learning_rate), decay), []).append(weight)
        self._adam = torch.optim.AdamW(
            [{"params": ps, "peak": lr, "weight_decay": wd} for (lr, wd), ps in groups.items()],
            eps=settings.adam_epsilon,
            fused=True,
        )
        averaged = self._weights if settings.average and stage.evaluate else {}
        self._average = {name: weight.detach().clone() for name, weight in averaged.items()}

    def step(self, number: int, done: float) -> Tensor:
        """Update the weights, the share `done` through the stage. Returns the gradient norm."""
        settings, weights = self._settings, list(self._weights.values())
        rise = done / settings.warmup if done < settings.warmup else 1.0
        for group in self._adam.param_groups:
            group["lr"] = group["peak"] * min(rise, (1 - done) / settings.decay)
        norm = torch.nn.utils.clip_grad_norm_(weights, settings.clip_norm, foreach=True)
        self._adam.step()
        self._adam.zero_grad()
        if self._average:
            # A short memory at first, or a short run would keep its random starting weights.
            decay = min(settings.average, number / (number + 9))
            get_ema_multi_avg_fn(decay)(list(self._average.values()), weights, number)
        return norm

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the average in the weights' place for a while."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state(self) -> dict[str, Tensor]:
        state = {f"average/{name}": value for name, value in self._average.items()}
        for name, weight in self._weights.items():
            state |= {f"{key}/{name}": v for key, v in self._adam.state.get(weight, {}).items()}
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for entry, value in state.items():
            key, name = entry.split("/")
            weight = self._weights[name]
            if key == "average":
                self._average[name].copy_(value)
            else:
                self._adam.state[weight][key] = value.to(weight.device)

    @torch.no_grad()
    def _swap(self) -> None:
        for name, average in self._average.items():
            held = self._weights[name].clone()
            self._weights[name].copy_(average)
            average.copy_(held)
