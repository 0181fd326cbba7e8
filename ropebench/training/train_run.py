"""One model of a training grid: from its settings to its checkpoint folder."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ropebench import outputs
from ropebench.distributed import on_rank_zero
from ropebench.errors import UsageError
from ropebench.files import claim, digest, read_json, write_json
from ropebench.kernels import dispatch
from ropebench.models import checkpoint, hardware
from ropebench.models.checkpoint import Checkpoint
from ropebench.models.configs import CONFIG
from ropebench.models.positions import Position
from ropebench.models.small import Shape, Transformer
from ropebench.results.training import CURVE, TRAINING, write_curve
from ropebench.rope.config import RopeConfig
from ropebench.training.loop import NextToken
from ropebench.training.recipe import Recipe
from ropebench.training.trainer import SNAPSHOT, Diverged, Trainer

LAST_GOOD = "last-good"
# training.json is written before any of these, and says whose they are.
WRITTEN = (
    *(CONFIG, checkpoint.WEIGHTS, checkpoint.OWN_WEIGHTS, checkpoint.TOKENIZER, "tokenizer_config.json"),
    *(SNAPSHOT, CURVE, LAST_GOOD),
)


@dataclass(frozen=True)
class TrainRun:
    folder: Path
    record: dict[str, Any]
    """The start of its training.json. Its `settings` identify the run."""
    recipe: Recipe
    rope: RopeConfig
    start: Path | tuple[Shape, Position]
    """A checkpoint to go on from, or what to build."""

    def is_trained(self) -> bool:
        """Whether the folder holds this very run, finished. One that holds any other model is refused."""
        record = self.folder / TRAINING
        if record.exists() and digest(read_json(record).get("settings")) == digest(self.record["settings"]):
            return (self.folder / CONFIG).exists()
        if record.exists():
            raise UsageError(f"{self.folder} holds a model with other settings or text. Choose another --out.")
        outputs.check(self.folder, "train", WRITTEN)
        return False

    def train(self, tokenizer: Tokenizer, text: NDArray[np.uint16], kernel: str, device: torch.device) -> str | None:
        """Train to the end, and return None; or say how the run diverged."""

        def begin() -> bool:
            stack.enter_context(claim(self.folder))
            if not (done := self.is_trained()):
                write_json(self.folder / TRAINING, self.record)
            return done

        def finish(folder: Path, curve: list[list[float]]) -> None:
            folder.mkdir(exist_ok=True)
            write_curve(self.folder, curve)
            facts = {"device": hardware.describe(device), "kernels": sorted(kernels), "versions": hardware.versions()}
            write_json(folder / TRAINING, self.record | facts | {"seconds": round(curve[-1][-1]) if curve else 0})
            checkpoint.save(folder, Checkpoint(network, self.rope, tokenizer))
            (folder / SNAPSHOT).unlink(missing_ok=True)

        seed = self.record["settings"]["seed"]
        with ExitStack() as stack, dispatch.recording() as kernels:
            if on_rank_zero(begin):
                return None
            if isinstance(self.start, Path):
                network = checkpoint.load(self.start).network
            else:
                network = Transformer(*self.start, self.rope.geometry)
                network.initialise(seed)
            table = self.rope.encoding(self.rope.claimed_length)
            objective = NextToken(
                network.to(device), table, self.recipe, kernel, text, tokenizer.get_vocab_size(), seed
            )
            trainer = Trainer(objective, self.folder / SNAPSHOT)
            try:
                trainer.run(self.folder.name)
            except Diverged as divergence:
                on_rank_zero(lambda: finish(self.folder / LAST_GOOD, trainer.curve))
                return (
                    f"Training diverged {divergence}. The model as it was after step {divergence.good_step} is in "
                    f"{self.folder / LAST_GOOD}. Try a lower --learning-rate."
                )
            on_rank_zero(lambda: finish(self.folder, trainer.curve))
        return None
