"""The optimisation itself, with a snapshot that an interrupted run resumes from."""

import math
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from ropebench.distributed import on_rank_zero, world
from ropebench.errors import UsageError
from ropebench.files import write_atomically
from ropebench.kernels.inputs import Placement
from ropebench.kernels.matmul import has_fast_matmul, is_emulated
from ropebench.models import hardware
from ropebench.models.small import Transformer
from ropebench.rope.encoding import Encoding
from ropebench.terminal import log, progress
from ropebench.training.batches import IGNORED, Tokens, make_batch
from ropebench.training.recipe import Recipe

# A CPU's chunk of logits stays in its cache.
CPU_ROWS, GPU_ROWS = 256, 32768


def summed_loss(states: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The total cross-entropy of `states` (tokens, width) times `weight` (vocabulary, width), but for IGNORED ones."""
    return _SummedLoss.apply(states, weight, targets)


class _SummedLoss(torch.autograd.Function):
    """The gradient of the logits is the softmax minus one at the target, so each chunk yields it at once."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        rows = CPU_ROWS if states.is_cpu else GPU_ROWS
        counted, targets = (targets != IGNORED)[:, None], targets.clamp(min=0)[:, None]
        losses, state_grads, weight_grad = [], [], torch.zeros_like(weight)
        kind = states.device.type
        narrow = weight.to(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype)
        for x, target, counts in zip(
            *(t.split(rows) for t in (states.to(narrow.dtype), targets, counted)), strict=True
        ):
            log_probabilities = torch.log_softmax(x @ narrow.T, -1, dtype=weight.dtype)
            losses.append(-log_probabilities.gather(1, target) * counts)
            grad = log_probabilities.exp_().scatter_(1, target, -1, reduce="add").to(narrow.dtype)
            state_grads.append(grad @ narrow * counts)
            weight_grad += grad.T @ (x * counts)
        ctx.save_for_backward(torch.cat(state_grads).to(states.dtype), weight_grad)
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(saved * grad for saved in ctx.saved_tensors), None


SECONDS_BETWEEN_SNAPSHOTS = 30
# A loss this many times that of a uniform guess is divergence, as is one that is not finite.
DIVERGED_LOSS = 4
# DroPE trains without positions for this last share of the steps.
DROPPED_SHARE = 0.4
FREQUENCIES = ("positions.gamma", "positions.beta")


class Diverged(Exception):
    """The network is left as it was at the last step whose loss was no worse than a guess."""

    def __init__(self, step: int, loss: float, good_step: int) -> None:
        super().__init__(f"at step {step}, with a loss of {loss:.3g}")
        self.good_step = good_step


class _Loss(nn.Module):
    """All that has a gradient, as one module for DDP."""

    def __init__(self, network: Transformer, table: Encoding, length: int, kernel: str) -> None:
        super().__init__()
        self.network, self.table, self.kernel = network, table, kernel
        device = network.embed_tokens.weight.device
        self.plain, self.own = (Placement(e, length, device) for e in (table, network.positions.adapt(table)))

    def forward(self, inputs: Tensor, targets: Tensor, before_drop: bool) -> Tensor:
        positions = self.network.positions
        placement = self.plain if before_drop and positions.position.name == "drope" else self.own
        if positions.position.name == "learnable-rope":
            placement = Placement(self.table, inputs.shape[1], inputs.device)
            placement.vary(placement.near.frequencies * positions.multipliers())
        states = self.network(inputs, inputs.shape[1], placement, self.kernel)
        return summed_loss(states.flatten(0, 1), self.network.embed_tokens.weight, targets.flatten())


class _WithoutBfloat16(TorchFunctionMode):
    """Muon orthogonalises a bfloat16 copy of each update, and has no option for that. This makes the copy float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].to(torch.float32, copy=True) if func is Tensor.bfloat16 else func(*args, **kwargs or {})


class _Muon(torch.optim.Muon):
    def step(self, closure: Any = None) -> Any:
        emulated = is_emulated(self.param_groups[0]["params"][0].device, torch.bfloat16)
        with _WithoutBfloat16() if emulated else nullcontext():
            return super().step(closure)


def make_optimizers(network: nn.Module, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Muon for the layers' matrices, and AdamW for the rest. Each group's `initial_lr` is its full rate."""
    named = dict(network.named_parameters())
    matrices = [named.pop(name) for name in list(named) if "layers." in name and named[name].ndim == 2]
    # A change of frequency turns a pair in proportion to the distance, so these two need far smaller steps.
    shares = dict(zip(FREQUENCIES, (0.1, 1 / recipe.stages[-1].length), strict=True))
    groups = [{"params": [named.pop(name)], "lr": recipe.other_rate * shares[name]} for name in shares if name in named]
    groups.insert(0, {"params": list(named.values()), "lr": recipe.other_rate})
    optimizers: list[torch.optim.Optimizer] = [
        _Muon(matrices, lr=recipe.matrix_rate, weight_decay=recipe.weight_decay),
        torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.0, fused=True),
    ]
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["initial_lr"] = group["lr"]
    return optimizers


class Trainer:
    def __init__(self, network: Transformer, table: Encoding, recipe: Recipe, kernel: str, snapshot: Path) -> None:
        """`table` is the encoding that a plain RoPE model would train under."""
        self.network, self.recipe, self.snapshot = network, recipe, snapshot
        self.device = network.embed_tokens.weight.device
        self.optimizers = make_optimizers(network, recipe)
        # A frequency's gradient grows with the length, and would decide how far every weight's is clipped.
        self.clipped = [value for name, value in network.named_parameters() if name not in FREQUENCIES]
        self.curve: list[list[float]] = []
        if tensors := on_rank_zero(self._read_snapshot):
            self._restore(tensors)
            log(f"Resuming after step {len(self.curve)} of {recipe.steps}.")
        self.loss: nn.Module = _Loss(network, table, recipe.stages[-1].length, kernel)
        if world.size > 1:
            self.loss = DistributedDataParallel(self.loss, process_group=hardware.gradient_group(self.device))
        if self.device.type == "cuda":
            self.narrow = not is_emulated(self.device, torch.bfloat16)
        else:
            self.narrow = has_fast_matmul(torch.bfloat16) and kernel != "fused"  # The interpreter has no bfloat16.

    def run(self, text: NDArray[np.uint16], vocabulary: int, seed: int, name: str) -> None:
        schedule = [stage for stage in self.recipe.stages for _ in range(stage.steps)][len(self.curve) :]
        saved = time.monotonic()
        started = saved - (self.curve[-1][-1] if self.curve else 0)
        parameters, guess = list(self.network.parameters()), math.log(self.network.shape.vocab_size)
        good_step, good = len(self.curve), nn.utils.parameters_to_vector(parameters).detach()
        # Attention makes a token more expensive in a longer input.
        work = {stage: stage.batch * stage.length * (1 + stage.length / 1500) for stage in self.recipe.stages}
        with progress(sum(work[stage] for stage in schedule)) as advance:
            for step, stage in enumerate(schedule, len(self.curve)):
                loss, norm = self.gradients(step, *make_batch(text, vocabulary, stage, seed, step))
                if not (loss < DIVERGED_LOSS * guess and math.isfinite(norm)):
                    nn.utils.vector_to_parameters(good, parameters)
                    raise Diverged(step + 1, loss, good_step)
                if loss < guess:
                    good_step, good = step, nn.utils.parameters_to_vector(parameters).detach()
                    if time.monotonic() - saved >= SECONDS_BETWEEN_SNAPSHOTS and world.is_rank_zero:
                        self._save()
                        saved = time.monotonic()
                self.update(step)
                self.curve.append([step + 1, stage.length, loss, norm, time.monotonic() - started])
                advance(work[stage], f"{name}: step {step + 1}/{self.recipe.steps}, loss {loss:.3f}")

    def gradients(self, step: int, inputs: Tokens, targets: Tokens) -> tuple[float, float]:
        """Fill in the clipped gradients of a batch, and return its loss and their norm. Ranks share its rows."""
        scored, own = max(1, int((targets != IGNORED).sum())), slice(world.rank, None, world.size)
        if world.rank >= len(inputs):  # A rank with no row must still take part in the average.
            inputs, targets, own = inputs[:, :2], np.full_like(targets[:, :2], IGNORED), slice(1)
        rows = (torch.from_numpy(np.ascontiguousarray(part[own])).to(self.device) for part in (inputs, targets))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.narrow):
            loss = self.loss(*rows, step < (1 - DROPPED_SHARE) * self.recipe.steps) / scored
        self.network.zero_grad()
        (loss * world.size).backward()
        norm = nn.utils.clip_grad_norm_(self.clipped, 1.0, foreach=True)
        total = loss.detach().cpu()
        if world.size > 1:
            torch.distributed.all_reduce(total)
        return total.item(), norm.item()

    def update(self, step: int) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["initial_lr"] * self.recipe.rate_multiplier(step)
            optimizer.step()

    def _save(self) -> None:
        tensors = {f"model.{name}": tensor for name, tensor in self.network.state_dict().items()}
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
        self.network.load_state_dict({name: tensors[f"model.{name}"] for name in self.network.state_dict()})
        for number, optimizer in enumerate(self.optimizers):
            saved = optimizer.state_dict()
            for key in (key for key in tensors if key.startswith(f"optimizer.{number}.")):
                index, name = key.split(".")[2:]
                saved["state"].setdefault(int(index), {})[name] = tensors[key].clone()
            optimizer.load_state_dict(saved)
