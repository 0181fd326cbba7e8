"""The optimisation itself, with a snapshot that an interrupted run resumes from."""

import math
import time
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from safetensors import SafetensorError

from ropebench.errors import UsageError
from ropebench.files import write_atomically
from ropebench.kernels.matmul import has_fast_matmul
from ropebench.kernels.placement import Placement
from ropebench.models.small import Transformer
from ropebench.rope.encoding import Encoding
from ropebench.terminal import progress, say
from ropebench.training.batches import IGNORED, make_batch
from ropebench.training.recipe import Recipe

SECONDS_BETWEEN_SNAPSHOTS = 30
CURVE_COLUMNS = ("step", "length", "loss", "gradient_norm", "seconds")


class Trainer:
    def __init__(self, network: Transformer, recipe: Recipe, snapshot: Path) -> None:
        self.network, self.recipe, self.snapshot = network, recipe, snapshot
        self.device = network.embed_tokens.weight.device
        matrices = [p for p in network.layers.parameters() if p.ndim == 2]
        others = [network.embed_tokens.weight, *(p for p in network.parameters() if p.ndim < 2)]
        self.optimizers: dict[torch.optim.Optimizer, float] = {
            torch.optim.Muon(matrices, weight_decay=recipe.weight_decay): recipe.matrix_rate,
            torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0.0, fused=True): recipe.other_rate,
        }
        self.curve: list[list[float]] = []
        if snapshot.exists():
            self._restore()
            say(f"Resuming after step {len(self.curve)} of {recipe.steps}.")

    def run(self, text: NDArray[np.uint16], vocabulary: int, encoding: Encoding, kernel: str, seed: int) -> None:
        schedule = [stage for stage in self.recipe.stages for _ in range(stage.steps)][len(self.curve) :]
        placement = Placement(encoding, self.recipe.stages[-1].length, self.device)
        saved = time.monotonic()
        started = saved - (self.curve[-1][-1] if self.curve else 0)
        # Attention makes a token dearer in a longer input.
        work = {stage: stage.batch * stage.length * (1 + stage.length / 1500) for stage in self.recipe.stages}
        with progress(sum(work[stage] for stage in schedule)) as advance:
            for step, stage in enumerate(schedule, len(self.curve)):
                batch = make_batch(text, vocabulary, stage, seed, step)
                inputs, targets = (torch.from_numpy(part).to(self.device) for part in batch)
                loss, norm = self._step(step, inputs, targets, placement, kernel)
                self.curve.append([step + 1, stage.length, loss, norm, time.monotonic() - started])
                advance(work[stage], f"step {step + 1}/{self.recipe.steps}, length {stage.length}, loss {loss:.3f}")
                if time.monotonic() - saved >= SECONDS_BETWEEN_SNAPSHOTS:
                    self._save()
                    saved = time.monotonic()

    def _step(
        self, step: int, inputs: torch.Tensor, targets: torch.Tensor, placement: Placement, kernel: str
    ) -> tuple[float, float]:
        if self.device.type == "cuda":
            narrow = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            narrow = has_fast_matmul(torch.bfloat16) and kernel != "fused"  # The interpreter has no bfloat16.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=narrow):
            logits = self.network.logits(self.network(inputs, inputs.shape[1], placement, kernel))
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED)
        self.network.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0).item()
        if not math.isfinite(norm):
            self._save()
            raise UsageError(f"Training diverged at step {step + 1}. The state before it is in {self.snapshot}.")
        for optimizer, rate in self.optimizers.items():
            optimizer.param_groups[0]["lr"] = rate * self.recipe.rate_multiplier(step)
            optimizer.step()
        return loss.item(), norm

    def _save(self) -> None:
        tensors = {f"model.{name}": tensor for name, tensor in self.network.state_dict().items()}
        for number, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer.{number}.{index}.{name}": tensor for name, tensor in state.items()}
        tensors["curve"] = torch.tensor(self.curve, dtype=torch.float64)
        write_atomically(self.snapshot, safetensors.torch.save(tensors))

    def _restore(self) -> None:
        try:
            tensors = safetensors.torch.load_file(self.snapshot)
        except SafetensorError as error:
            raise UsageError(f"{self.snapshot} is damaged ({error}). Delete it to train from the start.") from error
        self.curve = tensors["curve"].tolist()
        self.network.load_state_dict({name: tensors[f"model.{name}"] for name in self.network.state_dict()})
        for number, optimizer in enumerate(self.optimizers):
            saved = optimizer.state_dict()
            for key in (key for key in tensors if key.startswith(f"optimizer.{number}.")):
                index, name = key.split(".")[2:]
                saved["state"].setdefault(int(index), {})[name] = tensors[key].clone()
            optimizer.load_state_dict(saved)
