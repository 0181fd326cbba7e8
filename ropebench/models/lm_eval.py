"""Any of our settings as a model for lm-evaluation-harness. No prompt is cut short, unless the setting is `crop`."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from ropebench.errors import UsageError
from ropebench.models import chat
from ropebench.models.backend import Probe, Questions, Request
from ropebench.models.decoding import decode
from ropebench.models.loading import ModelOptions, open_model
from ropebench.models.local import LocalBackend
from ropebench.options import parse_length
from ropebench.results.records import Response
from ropebench.rope.encoding import Encoding
from ropebench.rope.settings import Setting, parse_setting
from ropebench.terminal import progress

# As in lm-eval: its default for new tokens, and its names for their number.
NEW_TOKENS, NEW_TOKEN_NAMES = 256, ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
# Options of decoding that are not implemented, with the values at which they do nothing.
NEUTRAL = {"num_beams": 1, "repetition_penalty": 1}
NEUTRAL_WHEN_SAMPLING = NEUTRAL | {"top_p": 1, "top_k": 0, "min_p": 0}


def lm_eval_model(
    model: str | Path | None = None,
    *,
    method: str = "none",
    base: str | float | None = None,
    factor: str | float = "auto",
    rolling_window: str | int | None = None,
    trained_length: str | int | None = None,
    kernel: str = "auto",
    device: str | None = None,
    dtype: str | None = None,
) -> Any:
    """A model for `lm_eval.simple_evaluate`. Perplexity tasks read each document whole, or in `rolling_window`s."""
    try:
        from lm_eval.api.model import TemplateLM
    except ModuleNotFoundError as error:
        raise UsageError(f"This needs the package {error.name}. Install the harness: pip install lm-eval") from error
    setting = parse_setting(method, base, factor)
    window = None if rolling_window is None else parse_length(rolling_window, "rolling_window")
    backend = open_model(model, ModelOptions(trained_length=trained_length, kernel=kernel, device=device, dtype=dtype))
    return type("Ropebench", (Harness, TemplateLM), {})(backend, setting, window)


class Harness:
    """The methods that lm-eval's `TemplateLM` leaves open, under its names."""

    def __init__(self, backend: LocalBackend, setting: Setting, rolling_window: int | None = None) -> None:
        super().__init__()
        self._backend, self._model, self._setting, self._window = backend, backend.model, setting, rolling_window
        self._seeds = count()

    @property
    def eot_token_id(self) -> int:
        """What stands before a text that has no context."""
        marks = [] if self._model.bos is None else [self._model.bos]
        return [*marks, *self._model.stop_tokens, *self._model.encode("\n")][0]

    @property
    def tokenizer_name(self) -> str:
        return self._model.fingerprint

    def get_model_info(self) -> dict[str, str]:
        return {"model_name": self._model.name, "setting": self._setting.label, "dtype": self._backend.precision}

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._model.chat_template if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return chat.render(self._model, chat_history, enable_thinking=False, **options)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        tokens, bos = chat.encode_markup(self._model, string), self._model.bos
        return tokens if bos is None or add_special_tokens is False or tokens[:1] == [bos] else [bos, *tokens]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        longest: dict[str, int] = {}  # A question's choices are compared, so they share one encoding.
        for (text, _), context, continuation in requests:
            longest[text] = max(longest.get(text, 0), len(context) + len(continuation))
        return [self._score(context, end, longest[text]) for (text, _), context, end in _with_progress(requests)]

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        totals = []
        for request in _with_progress(requests):
            tokens = [self.eot_token_id, *self.tok_encode(request.args[0], add_special_tokens=False)]
            length = self._setting.visible(self._model, min(len(tokens), self._window or len(tokens)))
            size = max(1, length - 1)
            spans = ((start, min(start + size, len(tokens))) for start in range(1, len(tokens), size))
            totals.append(sum(self._score(tokens[stop - size - 1 : a], tokens[a:stop], length)[0] for a, stop in spans))
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        return [self._generate(*request.args) for request in _with_progress(requests)]

    def _score(self, context: list[int], continuation: list[int], length: int) -> tuple[float, bool]:
        tokens = np.array(self._visible(context or [self.eot_token_id], len(continuation)) + continuation)
        probe = Probe(tokens, [np.arange(len(tokens) - len(continuation), len(tokens))])
        response = self._answer(probe, self._encoding(length))
        return -response.loss[0], response.hits == response.tokens

    def _generate(self, context: str, options: dict[str, Any]) -> str:
        temperature = 0 if options.get("do_sample") is False else float(options.get("temperature", 0))
        for name, neutral in (NEUTRAL_WHEN_SAMPLING if temperature else NEUTRAL).items():
            if options.get(name) not in (None, neutral):
                raise UsageError(f"The task decodes with {name}, which ropebench lacks. Set {name}={neutral} for it.")
        new = next((int(options[name]) for name in NEW_TOKEN_NAMES if options.get(name)), NEW_TOKENS)
        until = options.get("until") or []
        stop = tuple(filter(None, [until] if isinstance(until, str) else until))
        prompt = self._visible(self.tok_encode(context) or [self.eot_token_id], new)
        questions = Questions(np.array(prompt[:-1]), [np.array(prompt[-1:])], [new], stop)
        encoding = self._encoding(questions.length)
        if not temperature and len(prompt) > 1:
            return self._answer(questions, encoding).outputs[0]
        (tokens,) = decode(self._backend, [prompt], encoding, new, temperature, next(self._seeds))
        return questions.before_stop(self._model.text_after(prompt, tokens))

    def _visible(self, prompt: list[int], following: int) -> list[int]:
        """The whole prompt, or under `crop` what fits: the BOS or the opening of the chat template, and the end."""
        length = len(prompt) + following
        if not (cut := length - self._setting.visible(self._model, length)):
            return prompt
        opening = chat.encode_markup(self._model, chat.frame(self._model).opening) if self._model.chat_template else []
        kept = next((i for i, (a, b) in enumerate(zip(prompt, opening, strict=False)) if a != b), len(opening))
        if (kept := max(kept, prompt[0] == self._model.bos)) + cut >= len(prompt):
            raise UsageError(f"With crop, an answer of {following} tokens leaves no room for its prompt.")
        return prompt[:kept] + prompt[kept + cut :]

    def _encoding(self, length: int) -> Encoding:
        if status := self._setting.unsupported_reason(self._model, length):
            raise UsageError(f"{self._model.name} cannot run {self._setting.label} on {length} tokens: {status}.")
        return self._setting.encoding(self._model, self._setting.visible(self._model, length))

    def _answer(self, request: Request, encoding: Encoding) -> Response:
        response, _ = self._backend.answer(request, encoding)
        if isinstance(response, str):
            raise UsageError(f"{self._model.name} has no answer to a request of {request.length:,} tokens: {response}.")
        return response


def _with_progress[T](requests: Sequence[T]) -> Iterator[T]:
    with progress(len(requests)) as advance:
        for request in requests:
            yield request
            advance(1, "lm-eval")
