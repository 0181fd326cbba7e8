"""What `train` minimises: the small transformer's next-token loss, stage by stage of a recipe."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ropebench.distributed import world
from ropebench.kernels.inputs import Placement
from ropebench.kernels.matmul import has_fast_matmul, is_emulated
from ropebench.models.small import Transformer
from ropebench.rope.encoding import Encoding
from ropebench.training.batches import IGNORED, make_batch
from ropebench.training.recipe import Recipe
from ropebench.training.trainer import Objective, Step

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


# DroPE trains without positions for this last share of the steps.
DROPPED_SHARE = 0.4
FREQUENCIES = ("positions.gamma", "positions.beta")


class _Loss(nn.Module):
    """The summed loss of a batch, under the positions that the network trains with."""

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
        options = {name: torch.float32 if value is torch.bfloat16 else value for name, value in (kwargs or {}).items()}
        return func(*args, **options)


class _Muon(torch.optim.Muon):
    def step(self, closure: Any = None) -> Any:
        emulated = is_emulated(self.param_groups[0]["params"][0].device, torch.bfloat16)
        with _WithoutBfloat16() if emulated else nullcontext():
            return super().step(closure)


def make_optimizers(network: nn.Module, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Muon for the layers' matrices, and AdamW for the rest."""
    named = dict(network.named_parameters())
    matrices = [named.pop(name) for name in list(named) if "layers." in name and named[name].ndim == 2]
    # A change of frequency turns a pair in proportion to the distance, so these two need far smaller steps.
    shares = dict(zip(FREQUENCIES, (0.1, 1 / recipe.stages[-1].length), strict=True))
    groups = [{"params": [named.pop(name)], "lr": recipe.other_rate * shares[name]} for name in shares if name in named]
    groups.insert(0, {"params": list(named.values()), "lr": recipe.other_rate})
    return [
        _Muon(matrices, lr=recipe.matrix_rate, weight_decay=recipe.weight_decay),
        torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.0, fused=True),
    ]


class NextToken(Objective):
    """The ranks share each batch's rows."""

    network: Transformer

    def __init__(
        self,
        network: Transformer,
        table: Encoding,
        recipe: Recipe,
        kernel: str,
        text: NDArray[np.uint16],
        vocabulary: int,
        seed: int,
    ) -> None:
        """`table` is the encoding that a plain RoPE model would train under, and `vocabulary` is the tokenizer's."""
        super().__init__()
        self.network, self.recipe, self.text, self.vocabulary, self.seed = network, recipe, text, vocabulary, seed
        self.guess = math.log(network.shape.vocab_size)
        self.summed_loss = _Loss(network, table, recipe.stages[-1].length, kernel)
        self.device = network.embed_tokens.weight.device
        if self.device.type == "cuda":
            self.narrow = not is_emulated(self.device, torch.bfloat16)
        else:
            self.narrow = has_fast_matmul(torch.bfloat16) and kernel != "fused"  # The interpreter has no bfloat16.

    def forward(self, step: int) -> Tensor:
        inputs, targets = make_batch(self.text, self.vocabulary, self.recipe.stage_at(step), self.seed, step)
        scored, own = max(1, int((targets != IGNORED).sum())), slice(world.rank, None, world.size)
        if world.rank >= len(inputs):  # A rank with no row must still take part in the average.
            inputs, targets, own = inputs[:, :2], np.full_like(targets[:, :2], IGNORED), slice(1)
        rows = (torch.from_numpy(np.ascontiguousarray(part[own])).to(self.device) for part in (inputs, targets))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.narrow):
            return self.summed_loss(*rows, step < (1 - DROPPED_SHARE) * self.recipe.steps) / scored

    def schedule(self, step: int, seconds: float) -> Step | None:
        recipe = self.recipe
        if step >= recipe.steps:
            return None
        return Step(
            recipe.stage_at(step).length, recipe.rate_multiplier(step), recipe.work(step) / recipe.work(recipe.steps)
        )

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return make_optimizers(self.network, self.recipe)

    def clipped_groups(self) -> list[list[nn.Parameter]]:
        # A frequency's gradient grows with the length, and would decide how far every weight's is clipped.
        return [[value for name, value in self.network.named_parameters() if name not in FREQUENCIES]]
