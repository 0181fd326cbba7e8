"""The backend that runs a model's weights in this process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ropebench.errors import is_out_of_memory
from ropebench.kernels import dispatch
from ropebench.kernels.inputs import KVCache, Placement
from ropebench.models import chunking, hardware
from ropebench.models.backend import NOT_FINITE, OUT_OF_MEMORY, Questions, Request
from ropebench.models.decoding import answer_questions
from ropebench.models.model import Model, Tokens
from ropebench.results.records import Machine, Response
from ropebench.rope.encoding import Encoding

LOGITS_PER_CHUNK = 1 << 24


class Network(Protocol):
    def __call__(
        self, tokens: Tensor, last: int, placement: Placement, kernel: str, caches: Sequence[KVCache]
    ) -> Tensor:
        """Final states (batch, last, width) of the `last` tokens of (batch, length)."""

    def logits(self, states: Tensor) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class LocalBackend:
    model: Model
    network: Network
    device: torch.device
    dtype: torch.dtype
    kernel: str = "auto"
    takes_padding: bool = True
    """Whether rows of unlike lengths can share a batch."""

    @property
    def precision(self) -> str:
        return hardware.dtype_name(self.dtype)

    @property
    def machine(self) -> Machine:
        return Machine(hardware.describe(self.device), hardware.versions())

    def answer(self, request: Request, encoding: Encoding) -> tuple[Response | str, list[str]]:
        try:
            with dispatch.recording() as used:
                response = within_memory(lambda: self._respond(request, encoding))
        except FloatingPointError:
            return NOT_FINITE, []
        return (OUT_OF_MEMORY, []) if response is None else (response, sorted(used))

    def _respond(self, request: Request, encoding: Encoding) -> Response:
        if isinstance(request, Questions):
            return Response(outputs=answer_questions(self, request, encoding))
        sizes = [len(group) for group in request.groups]
        if not any(sizes):
            return Response([0.0] * len(sizes), [0] * len(sizes), sizes)
        outcome = self.score(request.tokens, np.concatenate(request.groups), encoding)
        if not outcome[0].isfinite().all():
            raise FloatingPointError
        losses, hits = ([part.sum().item() for part in values.split(sizes)] for values in outcome)
        return Response(losses, hits, sizes)

    @torch.inference_mode()
    def score(self, tokens: Tokens, scored: Tokens, encoding: Encoding) -> tuple[Tensor, Tensor]:
        """The loss of the token at each scored position, and whether it was ranked first."""
        losses, hits = self.losses(tokens, scored, Placement(encoding, len(tokens) - 1, self.device))
        return losses.cpu().double(), hits.cpu()

    def losses(self, tokens: Tokens, scored: Tokens, placement: Placement) -> tuple[Tensor, Tensor]:
        """`score` on the device, with gradients for whatever the placement varies."""
        ids, positions = torch.from_numpy(tokens).to(self.device), torch.from_numpy(scored).to(self.device)
        first = int(scored.min())
        states = self.network(ids[None, :-1], len(tokens) - first, placement, self.kernel, ())[0]
        states = states[(positions - first).to(states.device)]
        rows = chunking.size(LOGITS_PER_CHUNK // self.model.config.vocab_size)
        losses, hits = [], []
        for chunk, targets in zip(states.split(rows), ids[positions].split(rows), strict=True):
            logits = self.network.logits(chunk).to(self.device, torch.promote_types(self.dtype, torch.float32))
            losses.append(F.cross_entropy(logits, targets, reduction="none"))
            hits.append(logits.argmax(-1) == targets)
        return torch.cat(losses), torch.cat(hits)


def within_memory[T](work: Callable[[], T]) -> T | None:
    """The result of `work`, retried in smaller chunks if it runs out of memory; or None if it does so again."""
    for attempt in (work, chunking.low_memory()(work)):
        try:
            return attempt()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        torch.cuda.empty_cache()  # Only here has the error let go of the failed attempt's tensors.
    return None
