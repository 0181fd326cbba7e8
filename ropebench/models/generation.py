"""`ropebench generate`: continuing prompts through a KV cache."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ropebench.errors import UsageError
from ropebench.kernels.inputs import KVCache, Placement
from ropebench.models.loading import ModelOptions, open_model
from ropebench.models.local import LocalBackend
from ropebench.options import parse_length
from ropebench.rope.encoding import Encoding
from ropebench.rope.settings import parse_setting


def generate(
    prompts: str | Sequence[str],
    *,
    model: str | Path | None = None,
    method: str = "none",
    base: str | float | None = None,
    factor: str | float = "auto",
    new_tokens: str | int = 64,
    temperature: float = 0.0,
    trained_length: str | int | None = None,
    kernel: str = "auto",
    device: str | None = None,
    dtype: str | None = None,
    seed: int = 0,
) -> list[str]:
    """The continuation of each prompt. Its encoding is fixed once, from its own length plus the new tokens."""
    setting, count = parse_setting(method, base, factor), parse_length(new_tokens, "--new-tokens")
    if not temperature >= 0 or seed < 0:
        raise UsageError("--temperature and --seed must be 0 or more.")
    backend = open_model(model, ModelOptions(trained_length=trained_length, kernel=kernel, device=device, dtype=dtype))
    loaded = backend.model
    start = [] if loaded.bos is None else [loaded.bos]
    room = setting.visible(loaded, 2**62) - count
    if room <= len(start):
        raise UsageError(f"With crop, --new-tokens must leave room for a prompt within {room + count} tokens.")
    rows = [
        start + loaded.encode(text)[len(start) - room :]
        for text in ([prompts] if isinstance(prompts, str) else prompts)
    ]
    if not rows or not all(rows):
        raise UsageError("There is nothing to continue. Give a prompt that is not empty.")
    # A row's neighbours must not change its encoding, so only rows with equal ones share a batch.
    batches: dict[Encoding, list[int]] = {}
    for index, row in enumerate(rows):
        if status := setting.unsupported_reason(loaded, len(row) + count):
            raise UsageError(f"{loaded.name} cannot run {setting.label} on {len(row) + count} tokens: {status}.")
        batches.setdefault(setting.encoding(loaded, len(row) + count), []).append(index)
    texts = {}
    for encoding, indices in batches.items():
        continuations = decode(backend, [rows[index] for index in indices], encoding, count, temperature, seed)
        for index, new in zip(indices, continuations, strict=True):
            texts[index] = loaded.text_after(rows[index], new)
    return [texts[index] for index in range(len(rows))]


@torch.inference_mode()
def decode(
    backend: LocalBackend, rows: list[list[int]], encoding: Encoding, count: int, temperature: float = 0, seed: int = 0
) -> list[list[int]]:
    """Up to `count` new tokens for each row, in one left-padded batch."""
    model, network, device, width = backend.model, backend.network, backend.device, max(map(len, rows))
    tokens = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
    placement = Placement(encoding, width + count, device, tuple(width - len(row) for row in rows))
    caches = [KVCache(width + count) for _ in range(model.config.num_hidden_layers)]
    # One stream of noise serves all rows, so a row's draws do not depend on its neighbours.
    generator = torch.Generator(device).manual_seed(seed)
    stops = torch.tensor(model.stop_tokens, dtype=torch.int64, device=device)
    steps, stopped = [], torch.zeros_like(tokens[:, :1], dtype=torch.bool)
    for _ in range(count):
        logits = network.logits(network(tokens, 1, placement, backend.kernel, caches)).to(device).float()
        if temperature:
            logits -= temperature * torch.empty_like(logits[0]).exponential_(generator=generator).log()
        tokens = logits.argmax(-1)
        stopped |= torch.isin(tokens, stops)
        steps.append(tokens.masked_fill(stopped, -1))
        if model.stop_tokens and stopped.all():
            break
    return [[token for token in row if token >= 0] for row in torch.cat(steps, 1).tolist()]
