"""The one training loop: learning rates, clipping, DDP, progress, divergence, and a snapshot to resume from."""

import math
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ropebench.distributed import on_rank_zero, world
from ropebench.errors import UsageError
from ropebench.files import write_atomically
from ropebench.models import hardware
from ropebench.terminal import log, progress

SNAPSHOT = "snapshot.safetensors"
SECONDS_BETWEEN_SNAPSHOTS = 30
# A loss this many times that of a uniform guess is divergence, as is one that is not finite.
DIVERGED_LOSS = 4


@dataclass(frozen=True)
class Step:
    length: int
    rate_multiplier: float
    done: float
    """The share of the whole run's work that comes before this step."""


class Objective(nn.Module, ABC):
    """What is trained, on what and for how long. Only the parameters of `network` that require a gradient change."""

    network: nn.Module
    guess: float
    """The loss of a uniform guess."""

    @abstractmethod
    def forward(self, step: int) -> Tensor:
        """This rank's part of the step's loss, which is their sum. It depends on the step and the weights alone."""

    @abstractmethod
    def schedule(self, step: int, seconds: float) -> Step | None:
        """The step that follows so many steps and seconds of training, or None at the end."""

    @abstractmethod
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """New ones, at their full learning rates."""

    @abstractmethod
    def clipped_groups(self) -> list[list[nn.Parameter]]:
        """Each group's gradient is clipped to a norm of 1. The curve shows the first group's norm."""


class Diverged(Exception):
    """The network is left as it was at the last step whose loss was no worse than a guess."""

    def __init__(self, step: int, loss: float, good_step: int) -> None:
        super().__init__(f"at step {step}, with a loss of {loss:.3g}")
        self.good_step = good_step


class Trainer:
    def __init__(self, objective: Objective, snapshot: Path) -> None:
        self.objective, self.snapshot = objective, snapshot
        self.parameters = {name: value for name, value in objective.network.named_parameters() if value.requires_grad}
        self.optimizers, self.clipped_groups = objective.optimizers(), objective.clipped_groups()
        for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
            group["initial_lr"] = group["lr"]
        self.curve: list[list[float]] = []
        """A row for each step, in the columns of curve.csv."""
        self.loss: nn.Module = objective
        if world.size > 1:
            group = hardware.gradient_group(next(objective.parameters()).device)
            self.loss = DistributedDataParallel(objective, process_group=group)

    def run(self, name: str) -> None:
        """Train to the end, from the snapshot if there is one."""
        if tensors := on_rank_zero(self._read_snapshot):
            self._restore(tensors)
            log(f"Resuming after step {len(self.curve)}.")
        step, seconds = len(self.curve), self.curve[-1][-1] if self.curve else 0
        saved = time.monotonic()
        started, guess = saved - seconds, self.objective.guess
        good_step, good = step, self._copy_parameters()
        planned = self.objective.schedule(step, seconds)
        with progress(1 - planned.done if planned else 0) as advance:
            while planned:
                loss, norm = self.gradients(step)
                if not (loss < DIVERGED_LOSS * guess and math.isfinite(norm)):
                    self.objective.network.load_state_dict(good, strict=False)
                    raise Diverged(step + 1, loss, good_step)
                if loss < guess:
                    good_step, good = step, self._copy_parameters()
                    if time.monotonic() - saved >= SECONDS_BETWEEN_SNAPSHOTS and world.is_rank_zero:
                        self._save()
                        saved = time.monotonic()
                self.update(planned.rate_multiplier)
                # A schedule may go by the clock, so all ranks take rank 0's.
                step, seconds = step + 1, on_rank_zero(lambda: time.monotonic() - started)
                self.curve.append([step, planned.length, loss, norm, seconds])
                before, planned = planned.done, self.objective.schedule(step, seconds)
                advance((planned.done if planned else 1) - before, f"{name}: step {step}, loss {loss:.3f}")

    def gradients(self, step: int) -> tuple[float, float]:
        """Fill in the step's clipped gradients, and return its loss and their norm."""
        loss = self.loss(step)
        self.objective.zero_grad()
        (loss * world.size).backward()  # DDP averages over the ranks.
        norms = [nn.utils.clip_grad_norm_(group, 1.0, foreach=True) for group in self.clipped_groups]
        total = loss.detach().cpu()
        if world.size > 1:
            torch.distributed.all_reduce(total)
        return total.item(), norms[0].item()

    def update(self, rate_multiplier: float) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["initial_lr"] * rate_multiplier
            optimizer.step()

    def _copy_parameters(self) -> dict[str, Tensor]:
        return {name: value.detach().clone() for name, value in self.parameters.items()}

    def _save(self) -> None:
        tensors = {f"model.{name}": value.detach() for name, value in self.parameters.items()}
        for number, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer.{number}.{index}.{name}": tensor for name, tensor in state.items()}
        tensors["curve"] = torch.tensor(self.curve, dtype=torch.float64)
        write_atomically(self.snapshot, safetensors.torch.save(tensors))

    def _read_snapshot(self) -> dict[str, Tensor] | None:
        try:
            return safetensors.torch.load_file(self.snapshot) if self.snapshot.exists() else None
        except SafetensorError as error:
            raise UsageError(f"{self.snapshot} is damaged ({error}). Delete it to train from the start.") from error

    def _restore(self, tensors: dict[str, Tensor]) -> None:
        self.curve = tensors["curve"].tolist()
        weights = {name: tensors[f"model.{name}"] for name in self.parameters}
        self.objective.network.load_state_dict(weights, strict=False)
        for number, optimizer in enumerate(self.optimizers):
            saved = optimizer.state_dict()
            for key in (key for key in tensors if key.startswith(f"optimizer.{number}.")):
                index, name = key.split(".")[2:]
                saved["state"].setdefault(int(index), {})[name] = tensors[key].clone()
            optimizer.load_state_dict(saved)
