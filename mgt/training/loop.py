"""The one training loop: any stages of any model, on any number of processes, resumable."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from mgt.errors import InputError, TrainingError
from mgt.io.progress import progress_bar
from mgt.nn.devices import choose_device, computing_on, release_free_memory
from mgt.training.checkpoint import Position, identity_of
from mgt.training.folder import CURVE_SUFFIX, RunFolder
from mgt.training.optimiser import Optimiser
from mgt.training.settings import LoopSettings
from mgt.training.stage import EpochSteps, Stage
from mgt.training.step import StepRunner

log = logging.getLogger(__name__)

REPORT_STEPS = 25  # losses are read from the device this seldom, and before each checkpoint

Item = TypeVar("Item")
Result = TypeVar("Result")


class Run:
    """A training run that writes its best model to `out`, and its own state to `out/training`.

    `fit` needs it entered, as a context manager, which locks the folder.
    """

    def __init__(
        self,
        out: Path,
        settings: LoopSettings,
        resume: bool = False,
        overwrite: bool = False,
        device: str | None = None,
    ) -> None:
        self.out, self.settings = out, settings
        self._folder = RunFolder(out, resume, overwrite)
        self._checkpoint = self._folder.checkpoint
        self.device = _device_of_this_process(device)
        # Alone, the accelerator is never asked for a device, and it could not change its mind.
        on_cpus = self.device.type == "cpu" and "LOCAL_RANK" in os.environ
        self.accelerator = Accelerator(cpu=on_cpus, mixed_precision="no")
        torch.manual_seed(settings.seed)

    @property
    def began_in(self) -> int:
        return self._folder.began_in

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self.accelerator.is_main_process:
                stack.enter_context(self._folder.locked())
            self._folder.look()
            self.accelerator.wait_for_everyone()  # all have looked at `out` before any writes to it
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def share(
        self, work: Callable[[Sequence[Item]], Iterable[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """`work` over all items, each done by one process, with the results in order on all."""
        rank, processes = self.accelerator.process_index, self.accelerator.num_processes
        with computing_on(self.device, self.settings.precision):
            shares = gather_object([list(work(items[rank::processes]))])
        return [shares[index % processes][index // processes] for index in range(len(items))]

    def fit(
        self, stages: Sequence[Stage], save: Callable[[Path], None], data: Iterable[object]
    ) -> None:
        """Run the stages. `save` writes the model; `data` is what a resumed run must have again."""
        folder, resuming = self._folder, self._folder.is_resuming
        self._identity = identity_of(self.settings.model_dump(), data)
        if folder.is_finished(self._identity):
            log.info("%s holds a finished model, so there is nothing to resume", self.out)
            return
        self._save = save
        self._modules = nn.ModuleList(stage.module for stage in stages).to(self.device)
        self._at, stored = self._checkpoint.load(self._identity) if resuming else (Position(), {})
        main = self.accelerator.is_main_process
        if resuming:
            with torch.no_grad():
                for name, weight in self._trained().items():
                    weight.copy_(stored["weights"][name])
            log.info("resuming after step %d", self._at.step)
        self._curves = None
        if main:
            folder.begin()
            self._curves = SummaryWriter(
                str(folder.curves), purge_step=self._at.step + 1, filename_suffix=CURVE_SUFFIX
            )
        try:
            if not resuming:
                self._write_checkpoint(None)
            for stage in stages[self._at.stage :]:
                self._run_stage(stage, stored.pop("optimiser", {}))
                self._at = Position(self._at.stage + 1, step=self._at.step, best=self._at.best)
        except (KeyboardInterrupt, OSError):
            log.info(
                "stopped at step %d; to go on, repeat the command with --resume", self._at.step
            )
            raise
        finally:
            if self._curves:
                self._curves.close()
        if main:
            if self._at.best is None:
                save(self.out)
            folder.finish(self._identity)
            log.info("the model is in %s", self.out)
        self.accelerator.wait_for_everyone()

    def _run_stage(self, stage: Stage, stored: Mapping[str, Tensor]) -> None:
        at, settings = self._at, self.settings
        if at.epoch >= stage.epochs:
            return
        runner = StepRunner(stage.module, settings, self.accelerator, self.device)
        optimiser = Optimiser(stage, settings)
        optimiser.restore(stored)
        while at.epoch < stage.epochs:
            began = time.monotonic()
            stage.module.train()
            results = self._run_epoch(stage, runner, optimiser)
            at.epoch, at.batch = at.epoch + 1, 0
            due = at.epoch % settings.evaluate_every == 0 or at.epoch == stage.epochs
            if stage.evaluate and due:
                stage.module.eval()
                with optimiser.averaged():
                    scores = stage.evaluate()
                    score = next(iter(scores.values()))
                    if at.best is None or score >= at.best:
                        at.best = score
                        if self.accelerator.is_main_process:
                            self._save(self.out)
                self._plot("dev", scores)
                results |= {f"dev {name}": value for name, value in scores.items()}
            self._write_checkpoint(optimiser)
            summary = ", ".join(f"{name} {value:.4f}" for name, value in results.items())
            seconds = time.monotonic() - began
            log.info(
                "%s epoch %d/%d: %s (%.0f s)", stage.name, at.epoch, stage.epochs, summary, seconds
            )
        self.accelerator.free_memory()

    def _run_epoch(
        self, stage: Stage, runner: StepRunner, optimiser: Optimiser
    ) -> dict[str, float]:
        at, settings, accelerator = self._at, self.settings, self.accelerator
        rank = accelerator.process_index
        seed = [settings.seed, at.stage, at.epoch]
        steps = EpochSteps(stage, seed, rank, accelerator.num_processes, settings.accumulate)
        unread: list[dict[str, Tensor]] = []
        losses = []
        with progress_bar(accelerator.is_main_process) as bar:
            title = f"{stage.name} {at.epoch + 1}/{stage.epochs}"
            task = bar.add_task(title, total=len(steps), completed=at.batch)
            for step in runner.load(steps, range(at.batch, len(steps))):
                # Seeding each step makes dropout repeat after a resume, with no state to store.
                torch.manual_seed(
                    np.random.SeedSequence([*seed, at.batch, rank]).generate_state(1)[0]
                )
                values = runner.accumulate(step)
                done = (at.epoch + (at.batch + 0.5) / len(steps)) / stage.epochs
                norm = optimiser.step(at.epoch * len(steps) + at.batch, done)
                unread.append(values | {"gradient norm": norm})
                at.batch, at.step = at.batch + 1, at.step + 1
                last = at.batch == len(steps)
                checkpoint_due = at.step % settings.checkpoint_steps == 0 and not last
                if last or checkpoint_due or at.step % REPORT_STEPS == 0:
                    losses += [self._report(stage, unread)] * len(unread)
                    unread.clear()
                    if self.device.type == "cpu":
                        release_free_memory()
                    bar.update(task, description=f"{title} loss {losses[-1]:.3f}")
                if checkpoint_due:
                    self._write_checkpoint(optimiser)
                bar.advance(task)
        return {"loss": float(np.mean(losses))} if losses else {}

    def _report(self, stage: Stage, unread: Sequence[Mapping[str, Tensor]]) -> float:
        means = torch.stack([torch.stack(list(values.values())) for values in unread]).mean(0)
        means = self.accelerator.reduce(means, "mean").cpu()
        # The latest update shows in no loss yet, and a checkpoint may follow.
        size = torch.nn.utils.get_total_norm([p.detach() for p in self._trained().values()], 1)
        if not (means.isfinite().all() and size.isfinite()):
            raise TrainingError(
                f"the loss or a weight was no longer finite by step {self._at.step}. The last "
                f"good checkpoint is {self._checkpoint.path}. Try a lower learning_rate, or "
                "--resume with --set precision=fp32"
            )
        self._plot(stage.name, dict(zip(unread[0], means.tolist(), strict=True)))
        return float(means[:-1].sum())

    def _plot(self, group: str, values: Mapping[str, float]) -> None:
        if self._curves:
            for name, value in values.items():
                self._curves.add_scalar(f"{group}/{name}", value, self._at.step)

    def _trained(self) -> dict[str, Tensor]:
        return {name: p for name, p in self._modules.named_parameters() if p.requires_grad}

    def _write_checkpoint(self, optimiser: Optimiser | None) -> None:
        if self.accelerator.is_main_process:
            groups = {
                "weights": self._trained(),
                "optimiser": optimiser.state() if optimiser else {},
            }
            self._checkpoint.save(self._identity, self.began_in, self._at, groups)


def _device_of_this_process(name: str | None) -> torch.device:
    if "LOCAL_RANK" not in os.environ or name == "cpu":
        return choose_device(name)
    if name not in (None, "cuda"):
        raise InputError(
            f"--device {name}: each of several processes takes its own; give cpu or cuda"
        )
    processes, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if 0 < gpus < processes:
        raise InputError(
            f"{processes} processes cannot share {gpus} GPU(s); start fewer, or add --device cpu"
        )
    return choose_device(f"cuda:{os.environ['LOCAL_RANK']}" if gpus else name)
