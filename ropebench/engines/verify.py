"""`ropebench verify`: does this running server do what was measured?"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from ropebench.engines import matching
from ropebench.engines.choice import choose_setting
from ropebench.engines.expected import Expected
from ropebench.engines.matching import Losses, Match
from ropebench.models.connection import ServerError
from ropebench.models.server_apis import TOO_LONG, TRUNCATED, Ollama, Prompt, Server, connect
from ropebench.options import format_length
from ropebench.results.excerpt import Excerpt
from ropebench.results.records import read_header
from ropebench.results.verdict import ALLOWED_RISE
from ropebench.rope.geometry import Floats
from ropebench.terminal import log

# Weights of fewer bits than these count as quantized, and as coarser than 8-bit ones.
FULL_BITS, EIGHT_BITS = 15, 7.5

Cause = Literal["tokenizer", "context", "truncation", "setting", "quality", "undecided"]


@dataclass(frozen=True)
class Verification:
    sentence: str
    cause: Cause | None = None
    """Why the server did not pass."""
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.cause is None

    def __bool__(self) -> bool:
        return self.ok


def verify(
    folder: str | Path,
    length: str | int,
    url: str,
    *,
    method: str | None = None,
    model: str | None = None,
    served_model: str | None = None,
    quantized: bool = False,
    diagnose: bool = False,
) -> Verification:
    """Compare a server with the run's best setting at this length, or with that method's."""
    choice = choose_setting(folder, length, method, model)
    info, dtype = choice.for_engine(choice.cell)[0], read_header(choice.folder).settings.dtype
    expected = Expected(choice.folder, choice.results, info, choice.cell, dtype)
    with connect(url, served_model) as server:
        log(f"Checking {server.model} on {server.engine} against {expected.chosen.name} at {_length(expected)}.")
        known, context = expected.known(), server.context()
        # The measured input's last token is only predicted, so a context of exactly that length does serve it.
        longest = min(expected.cell.length, max(context or math.inf, expected.cell.length) - server.reserved)
        # The tokenizer comes first, since ids mean nothing to another vocabulary.
        if difference := server.tokenizer_difference(expected.excerpt.test_text, expected.excerpt.test_ids):
            return Verification(difference, "tokenizer")
        if (fault := _check_context(server, expected, int(longest))) is not None:
            return fault
        if not (server.takes_ids or isinstance(server, Ollama)):
            sentence = f"The server reads all {_length(expected)} tokens, but verify cannot tell its setting"
            return Verification(f"{sentence}: {server.engine} gives no probabilities.", "undecided")
        counts = {size: len(losses) for size, losses in known[expected.chosen.name].items()}
        served = {size: _losses(server, expected.excerpt, size, n, int(longest)) for size, n in counts.items()}
        bits = server.weight_bits()
    allowed = matching.LOW_BIT_GAP if quantized else _explained_gap(bits)
    found = _match(served, expected, allowed)
    if found.kind not in ("same", "other") and (missing := expected.missing_neighbours()):
        if diagnose or expected.is_cheap:
            log(f"Computing {len(missing)} likely settings from the weights. They will be kept.")
            expected.compute(missing)
            found, missing = _match(served, expected, allowed), []
    else:
        missing = []
    sentence, cause = _conclusion(found, expected, allowed)
    notes = [] if math.isnan(found.gap) else [_evidence(found, expected)]
    if cause and missing:
        notes.append("Add --diagnose to compute the likely settings from the weights, once, and compare with them too.")
    if cause == "undecided" and found.gap > allowed:
        notes.append("If you know that the served weights or their KV cache are quantized, add --quantized.")
    if longest < expected.cell.length:
        notes.append(f"Its context of {context:,} tokens holds a prompt and its answer together.")
    return Verification(sentence, cause, notes)


def _length(expected: Expected) -> str:
    return format_length(expected.cell.length)


def _check_context(server: Server, expected: Expected, longest: int) -> Verification | None:
    """A stated context is not taken on trust: the server is sent the prompt."""
    length = expected.cell.length
    try:
        server.prefill(_prompt(expected.excerpt, length, longest))
    except ServerError as error:
        if error.status == TRUNCATED:
            advice = ["Raise num_ctx in its Modelfile, which a GGUF's own context length caps."]
            return Verification(str(error), "truncation", advice if isinstance(server, Ollama) else [])
        if error.status != TOO_LONG:
            raise
        if (context := server.context()) and context < length:
            return Verification(f"The server's context is {context:,} tokens, not {length:,}.", "context")
        return Verification(f"The server refuses a prompt of {longest:,} tokens.", "context", [str(error)])
    return None


def _prompt(excerpt: Excerpt, length: int, stop: int) -> Prompt:
    return Prompt(excerpt.window(length)[:stop], excerpt.window_text(length, 0, stop))


def _losses(server: Server, excerpt: Excerpt, length: int, count: int, longest: int) -> Floats:
    """Of the last `count` tokens of the input of this length."""
    positions, losses = range(length - count, min(length, longest)), np.full(count, np.nan)
    if server.takes_ids:
        losses[: len(positions)] = [score.loss for score in server.score(excerpt.window(length), positions)]
        return losses
    # Ollama tells only the likeliest next tokens, and tokenizes each prompt anew. Where that comes out otherwise
    # than usual, or the true token is not among them, there is no loss.
    completions = [server.complete(_prompt(excerpt, length, at), 1) for at in positions]
    surplus = [completion.read - at for completion, at in zip(completions, positions, strict=True)]
    usual = max(surplus, key=surplus.count, default=0)
    for index, at in enumerate(positions):
        before, token = (excerpt.window_text(length, place, place + 1) for place in (at - 1, at))
        if before and token and surplus[index] == usual:
            losses[index] = completions[index].next_losses.get(token, np.nan)
    return losses


def _explained_gap(bits: float | None) -> float:
    if bits is None or bits >= FULL_BITS:
        return matching.ROUNDING_GAP
    return matching.EIGHT_BIT_GAP if bits >= EIGHT_BITS else matching.LOW_BIT_GAP


def _match(served: Losses, expected: Expected, allowed_gap: float) -> Match:
    others = expected.known()
    return matching.match(served, others.pop(expected.chosen.name), others, allowed_gap)


def _conclusion(found: Match, expected: Expected, allowed_gap: float) -> tuple[str, Cause | None]:
    chosen, other = f"`{expected.chosen.name}`", f"`{found.neighbour.name}`" if found.neighbour else ""
    runs = f"The server runs {chosen} at {_length(expected)}"
    if found.kind == "same":
        return f"{runs}, as measured.", None
    if found.kind == "quantized":
        if (rise := math.expm1(found.rise)) > ALLOWED_RISE:
            return f"{runs}, but quantization raises the perplexity of the compared tokens by {rise:.0%}.", "quality"
        return f"{runs}, on quantized weights.", None
    if found.kind == "other":
        return f"The server runs {other}, not {chosen}.", "setting"
    if found.kind == "nearer":
        return f"The server does not run {chosen}: it is nearer to {other}.", "setting"
    if found.kind == "unknown":
        return f"The server does not run {chosen}: it differs as another factor or method would.", "setting"
    if math.isnan(found.gap):
        return f"Cannot tell whether the server runs {chosen}: only {found.tokens} tokens were scored.", "undecided"
    if found.gap > matching.LOW_BIT_GAP:
        return f"The server does not run {chosen} on the measured weights: it is far from them.", "setting"
    if found.gap > allowed_gap:
        rivals = "another setting, other weights or quantization"
        return f"The server differs from {chosen}, and verify cannot tell whether by {rivals}.", "undecided"
    rival = other or "another setting"
    return f"Cannot tell whether the server runs {chosen} or {rival}: quantization blurs the difference.", "undecided"


def _evidence(found: Match, expected: Expected) -> str:
    text = f"Over {found.tokens} tokens its losses are {found.gap:.3f} nats from those of `{expected.chosen.name}`"
    if found.kind in ("other", "nearer") and found.neighbour:
        text += (
            f", and over {len(found.neighbour.effect)} they are {found.neighbour.gap:.3f} from `{found.neighbour.name}`"
        )
    return f"{text} (root mean square). Their mean differs by {found.rise:+.3f}."
