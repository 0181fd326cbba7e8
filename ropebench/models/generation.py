"""`ropebench generate`: continuing prompts through a KV cache."""

from collections.abc import Sequence
from pathlib import Path

from ropebench.errors import UsageError
from ropebench.models.chat import chat_prompt
from ropebench.models.decoding import decode
from ropebench.models.loading import ModelOptions, open_model
from ropebench.models.model import Model
from ropebench.options import parse_length
from ropebench.rope.encoding import Encoding
from ropebench.rope.settings import parse_setting
from ropebench.terminal import log


def generate(
    prompts: str | Sequence[str],
    *,
    model: str | Path | None = None,
    method: str = "none",
    base: str | float | None = None,
    factor: str | float = "auto",
    new_tokens: str | int = 64,
    temperature: float = 0.0,
    chat: bool = False,
    trained_length: str | int | None = None,
    kernel: str = "auto",
    device: str | None = None,
    dtype: str | None = None,
    seed: int = 0,
) -> list[str]:
    """The continuation of each prompt. Its encoding is fixed once, from its own length plus the new tokens.

    With `chat`, each prompt is a user's message in the model's chat template.
    """
    setting, count = parse_setting(method, base, factor), parse_length(new_tokens, "--new-tokens")
    if not temperature >= 0 or seed < 0:
        raise UsageError("--temperature and --seed must be 0 or more.")
    backend = open_model(model, ModelOptions(trained_length=trained_length, kernel=kernel, device=device, dtype=dtype))
    loaded = backend.model
    room = setting.visible(loaded, 2**62) - count
    if room <= (loaded.bos is not None):
        raise UsageError(f"With crop, --new-tokens must leave room for a prompt within {room + count} tokens.")
    encode = chat_prompt if chat else _plain_prompt
    rows = [encode(loaded, text, room) for text in ([prompts] if isinstance(prompts, str) else prompts)]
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
    if loaded.chat_template and not chat and not all(texts.values()):
        log(f"{loaded.name} ended the text at once. It is an instruct model: to ask it something, add --chat.")
    return [texts[index] for index in range(len(rows))]


def _plain_prompt(model: Model, text: str, room: int) -> list[int]:
    start = [] if model.bos is None else [model.bos]
    return start + model.encode(text)[len(start) - room :]
