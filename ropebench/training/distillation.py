"""What `extend` minimises: the KL divergence of the scaled model at long distances from itself at short ones.

There is no language-model term, so a gain is not adaptation to the corpus.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ropebench.distributed import world
from ropebench.training.short_inputs import ShortInput, draw_short_input, draw_span
from ropebench.training.student import Student
from ropebench.training.trainer import Objective, Step

# So many steps serve for up to four times the trained length. Each doubling past that needs four times as many.
STEPS, EASY_FACTOR, MOST_STEPS = 345, 4, 16 * 345
WARM_UP_STEPS = 5
DECAY_SHARE = 0.5
BETAS = (0.9, 0.98)
LORA_RATE, FACTOR_RATE, ATTENTION_FACTOR_RATE = 2.5e-4, 0.01, 0.0025
REPEAT_WEIGHT = 0.1
# A CPU's chunk of logits stays in its cache.
CPU_ROWS = 8


@dataclass(frozen=True)
class Budget:
    """Training ends when either is spent."""

    steps: float
    seconds: float


def default_steps(factor: float) -> int:
    """For a length of `factor` times the trained one."""
    return min(MOST_STEPS, round(STEPS * max(1, factor / EASY_FACTOR) ** 2))


class Distillation(Objective):
    """Each rank takes one input a step."""

    network: Student

    def __init__(
        self,
        student: Student,
        text: NDArray[np.int32],
        bos: int | None,
        size: int,
        length: int,
        budget: Budget,
        seed: int,
    ) -> None:
        """Inputs of `size` tokens stand in for those of up to `length`."""
        super().__init__()
        self.network, self.guess = student, math.log(student.model.config.vocab_size)
        self.text, self.bos, self.size, self.length, self.budget, self.seed = text, bos, size, length, budget, seed

    def draw(self, step: int) -> ShortInput:
        rng = np.random.default_rng([self.seed, step, world.rank])
        return draw_short_input(rng, self.text, self.size, draw_span(rng, self.size, self.length), self.bos)

    def forward(self, step: int) -> Tensor:
        short = self.draw(step)
        texts, repeats = len(short.text_rows), len(short.repeat_rows)
        weights = np.repeat(np.array([1 / texts, REPEAT_WEIGHT / repeats], np.float32), [texts, repeats]) / world.size
        arrays = (
            short.tokens,
            short.positions,
            short.attention_bias(),
            np.r_[short.text_rows, short.repeat_rows],
            weights,
        )
        device = self.network.table.frequencies.device
        tokens, positions, bias, rows, row_weights = (torch.from_numpy(array).to(device) for array in arrays)
        teacher = self.network.teacher(tokens, rows)
        return weighted_kl(self.network(tokens, positions, bias, rows), teacher, row_weights)

    def schedule(self, step: int, seconds: float) -> Step | None:
        done = max(step / self.budget.steps, seconds / self.budget.seconds)
        rate = min(1, (step + 1) / WARM_UP_STEPS, (1 - done) / DECAY_SHARE)
        return Step(self.length, rate, done) if done < 1 else None

    def clipped_groups(self) -> list[list[nn.Parameter]]:
        table = self.network.table
        groups = list(self.network.model.parameters()), [table.log_factors], [table.log_attention_factor]
        return [[value for value in group if value.requires_grad] for group in groups]

    def optimizers(self) -> list[torch.optim.Optimizer]:
        groups = zip(self.clipped_groups(), (LORA_RATE, FACTOR_RATE, ATTENTION_FACTOR_RATE), strict=True)
        return [torch.optim.Adam([{"params": group, "lr": rate} for group, rate in groups if group], betas=BETAS)]


def weighted_kl(logits: Tensor, teacher_logits: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum, over rows, of KL(teacher || student)."""
    return _WeightedKl.apply(logits, teacher_logits, weights)


class _WeightedKl(torch.autograd.Function):
    """The gradient of a row's logits is the difference of the two distributions, so each chunk yields it at once."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, teacher_logits: Tensor, weights: Tensor) -> Tensor:
        grad, losses = torch.empty_like(logits), []
        rows = CPU_ROWS if logits.is_cpu else len(logits)
        chunks = (tensor.split(rows) for tensor in (logits, teacher_logits, weights[:, None], grad))
        for student, teacher, weight, out in zip(*chunks, strict=True):
            log_q, log_p = student.log_softmax(-1), teacher.log_softmax(-1)
            p = log_p.exp()
            losses.append((p * (log_p - log_q)).sum(-1, keepdim=True) * weight)
            torch.mul(log_q.exp_().sub_(p), weight, out=out)
        ctx.save_for_backward(grad)
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * grad, None, None
