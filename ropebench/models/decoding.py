"""Decoding through a KV cache: a batch of prompts, or many questions that branch from one prefill."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from ropebench.kernels.inputs import Placement
from ropebench.models import chunking
from ropebench.models.backend import Questions
from ropebench.models.caches import ModelCache
from ropebench.rope.encoding import Encoding

if TYPE_CHECKING:
    from ropebench.models.local import LocalBackend

# Each branch of a batch has its own copy of the cache. On a CPU, the copies take at most this much.
CPU_BRANCH_BYTES = 1 << 31
MAX_BRANCHES = 32
# Branches share a batch if their lengths differ by no more than this, since the difference is fed token by token.
MAX_LENGTH_SPREAD = 16


@dataclass(frozen=True)
class Decoder:
    """A model, and what it remembers of the tokens so far. Nothing else here touches a cache."""

    backend: "LocalBackend"
    placement: Placement
    caches: ModelCache

    @classmethod
    def empty(cls, backend: "LocalBackend", placement: Placement) -> Self:
        layers = backend.model.config.num_hidden_layers
        return cls(backend, placement, ModelCache(layers, placement.length))

    def feed(self, rows: list[list[int]] | Tensor) -> Tensor:
        """Read (batch, length) more tokens, and return the (batch, 1, vocabulary) logits of the next."""
        network, device = self.backend.network, self.backend.device
        states = network(torch.as_tensor(rows, device=device), 1, self.placement, self.backend.kernel, self.caches)
        return network.logits(states).to(device).float()

    def branch(self, rows: int) -> Self:
        """A batch whose rows all continue this decoder's one. It is valid until the next branch is made."""
        return replace(self, caches=self.caches.branch(rows))

    @property
    def nbytes(self) -> int:
        return self.caches.nbytes


@torch.inference_mode()
def decode(
    backend: "LocalBackend",
    rows: list[list[int]],
    encoding: Encoding,
    count: int,
    temperature: float = 0,
    seed: int = 0,
) -> list[list[int]]:
    """Up to `count` new tokens for each row, in one left-padded batch if the model can take one."""
    if not backend.takes_padding and len(set(map(len, rows))) > 1:
        return [decode(backend, [row], encoding, count, temperature, seed)[0] for row in rows]
    model, device, width = backend.model, backend.device, max(map(len, rows))
    tokens = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
    padding = tuple(width - len(row) for row in rows)
    decoder = Decoder.empty(backend, Placement(encoding, width + count, device, padding))
    # One stream of noise serves all rows, so a row's draws do not depend on its neighbours.
    generator = torch.Generator(device).manual_seed(seed)
    stops = torch.tensor(model.stop_tokens, dtype=torch.int64, device=device)
    steps, stopped = [], torch.zeros_like(tokens[:, :1], dtype=torch.bool)
    for _ in range(count):
        logits = decoder.feed(tokens)
        if temperature:
            logits -= temperature * torch.empty_like(logits[0]).exponential_(generator=generator).log()
        tokens = logits.argmax(-1)
        stopped |= torch.isin(tokens, stops)
        steps.append(tokens.masked_fill(stopped, -1))
        if model.stop_tokens and stopped.all():
            break
    return [[token for token in row if token >= 0] for row in torch.cat(steps, 1).tolist()]


@torch.inference_mode()
def answer_questions(backend: "LocalBackend", questions: Questions, encoding: Encoding) -> list[str]:
    """The greedy answer to each question. Logits that are not finite raise a FloatingPointError."""
    prefilled = Decoder.empty(backend, Placement(encoding, questions.length, backend.device))
    prefilled.feed([questions.prefix.tolist()])
    room = torch.cuda.mem_get_info(backend.device)[0] // 2 if backend.device.type == "cuda" else CPU_BRANCH_BYTES
    outputs: dict[int, str] = {}
    for batch in _batches(questions, chunking.size(min(MAX_BRANCHES, room // prefilled.nbytes))):
        outputs.update(zip(batch, _answer_batch(prefilled.branch(len(batch)), questions, batch), strict=True))
    return [outputs[index] for index in range(len(outputs))]


def _batches(questions: Questions, size: int) -> Iterator[list[int]]:
    lengths, batch = [len(branch) for branch in questions.branches], list[int]()
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) == size or lengths[index] - lengths[batch[0]] > MAX_LENGTH_SPREAD):
            yield batch
            batch = []
        batch.append(index)
    yield batch


def _answer_batch(decoder: Decoder, questions: Questions, batch: list[int]) -> list[str]:
    """The rows advance in step, with no padding: a long question is still read while a short one is answered."""
    model, rows = decoder.backend.model, [questions.branches[index].tolist() for index in batch]
    prompts = [questions.prompt(index) for index in batch]
    outputs, unfinished = [""] * len(batch), set(range(len(batch)))
    start, stop = 0, min(map(len, rows))
    while unfinished:
        best = decoder.feed([row[start:stop] for row in rows])[:, 0].max(-1)
        if not best.values.isfinite().all():
            raise FloatingPointError
        for number, (index, row, token) in enumerate(zip(batch, rows, best.indices.tolist(), strict=True)):
            if len(row) > stop:
                continue
            row.append(token)
            if token in model.stop_tokens:
                unfinished.discard(number)
            if number in unfinished:
                new = row[len(questions.branches[index]) :]
                text = model.text_after(prompts[number], new)
                outputs[number] = questions.before_stop(text)
                if outputs[number] != text or len(new) == questions.new_tokens[index]:
                    unfinished.remove(number)
        start, stop = stop, stop + 1
    return outputs
