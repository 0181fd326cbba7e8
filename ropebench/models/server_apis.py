"""What each serving engine can be asked, and how. Written from vLLM 0.36, SGLang 1.0, llama.cpp b9222 and Ollama 0.24.

Every method checks how many tokens the server says that it read, since some cut a long prompt without a word.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from ropebench.errors import UsageError, unknown
from ropebench.models.connection import SERVER_ERROR, Connection, ServerError

TOO_LONG, TRUNCATED, CANNOT_SCORE = "beyond-served-context", "truncated-by-server", "server-cannot-score"
# Text that was cut at a token's edge may come out a little longer or shorter when it is tokenized again.
RETOKENIZED_SLACK, RETOKENIZED_SHARE = 4, 0.02
OTHER_TOKENIZER = "The server's tokenizer is not the measured model's"


@dataclass(frozen=True)
class Prompt:
    """Some servers take the ids, and others only the text, which leaves out any BOS."""

    ids: list[int]
    text: str


@dataclass(frozen=True)
class Completion:
    text: str
    read: int
    """How many tokens the server found in the prompt."""
    next_losses: dict[str, float] = field(default_factory=dict)
    """For the likeliest first tokens, by their text, where the server tells."""


@dataclass(frozen=True)
class TokenScore:
    loss: float
    ranked_first: bool


@dataclass(eq=False)
class Server:
    """Any server with OpenAI's /v1/completions. It takes text, and only generates."""

    engine: ClassVar[str] = "an OpenAI-style server"
    takes_ids: ClassVar[bool] = False
    concurrency: ClassVar[int] = 4
    reserved: ClassVar[int] = 1
    """How many tokens of its context a prompt cannot use."""

    connection: Connection
    card: dict[str, Any]
    """The model's entry in /v1/models."""

    @property
    def model(self) -> str:
        return self.card["id"]

    def context(self) -> int | None:
        """The most tokens of a prompt and its answer, if the server states it."""
        return self.card.get("max_model_len")

    def weight_bits(self) -> float | None:
        """About how many bits a weight has, if the server tells."""
        return None

    def tokenize(self, text: str) -> list[int]:
        """Without special tokens. Only servers that take ids can do this, or `score`."""
        raise NotImplementedError

    @cached_property
    def _letter(self) -> int:
        """Some token that is whole text by itself."""
        return self.tokenize("a")[-1]

    def tokenizer_difference(self, text: str, ids: list[int]) -> str | None:
        """A sentence, if the server does not make these ids of the text. Some show only how many they make."""
        if self.takes_ids:
            return None if self.tokenize(text) == ids else f"{OTHER_TOKENIZER}: it gives a test text other ids."
        with self.checking():
            read = self._complete(Prompt(ids, text), 1).read
            if read - len(ids) in (0, 1):  # It may add a BOS.
                return None
        return f"{OTHER_TOKENIZER}: it finds {read} tokens in a test text of {len(ids)}."

    def score(self, ids: list[int], positions: Sequence[int]) -> list[TokenScore]:
        raise ServerError(CANNOT_SCORE, f"A prompt's losses cannot be had from {self.engine}.")

    def prefill(self, prompt: Prompt) -> None:
        """Have the server read a prompt, which raises a `ServerError` unless it reads all of it."""
        self.complete(prompt, 1)

    def complete(self, prompt: Prompt, new_tokens: int) -> Completion:
        """The greedy continuation."""
        with self.checking():
            completion = self._complete(prompt, new_tokens)
            self._check_read(completion.read, len(prompt.ids))
        return completion

    def _complete(self, prompt: Prompt, new_tokens: int) -> Completion:
        reply = self._completions(prompt.ids if self.takes_ids else prompt.text, new_tokens)
        return Completion(reply["choices"][0]["text"], reply["usage"]["prompt_tokens"])

    def _completions(self, prompt: str | list[int], new_tokens: int, **options: Any) -> Any:
        greedy = {"temperature": 0, "presence_penalty": 0, "frequency_penalty": 0}
        return self.connection.post(
            "/v1/completions", model=self.model, prompt=prompt, max_tokens=new_tokens, **greedy | options
        )

    def _check_read(self, read: int, sent: int) -> None:
        slack = 0 if self.takes_ids else RETOKENIZED_SLACK + RETOKENIZED_SHARE * sent
        # A cut prompt fills the context, so that is a sign even within the slack.
        if read < sent - slack or (read < sent and read >= (self.context() or math.inf) - self.reserved):
            raise ServerError(TRUNCATED, f"The server silently cut a prompt of {sent:,} tokens to {read:,}.")
        if read > sent + slack:
            raise ServerError(SERVER_ERROR, f"The server found {read:,} tokens in a prompt of {sent:,}.")

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Give the refusal of a long prompt its own status, and make a reply of another shape a `ServerError`."""
        try:
            yield
        except ServerError as error:
            if error.code == 400 and re.search(r"context (length|size)|maximum (allowed|model) length", str(error)):
                raise ServerError(TOO_LONG, str(error), error.code) from None
            raise
        except (LookupError, TypeError, AttributeError) as error:
            message = f"{self.connection.address} does not answer as {self.engine} does."
            raise ServerError(SERVER_ERROR, message) from error


class Vllm(Server):
    engine = "vLLM"
    takes_ids = True
    forces_tokens: ClassVar[bool] = True
    """Whether it can be made to generate a token, and still reports that token's unforced probability."""

    def tokenize(self, text: str) -> list[int]:
        with self.checking():
            return self.connection.post("/tokenize", model=self.model, prompt=text, add_special_tokens=False)["tokens"]

    def score(self, ids: list[int], positions: Sequence[int]) -> list[TokenScore]:
        ids = ids[: max(positions) + 1]
        prompt, forced = ids, dict[str, Any]()
        if self.forces_tokens and len(ids) == self.context():  # No new token would fit, so the last one is that.
            prompt, forced = ids[:-1], {"allowed_token_ids": ids[-1:]}
        with self.checking():
            reply = self._completions(prompt, 1, echo=True, logprobs=1, **forced)  # With 0, SGLang gives none.
            self._check_read(reply["usage"]["prompt_tokens"], len(prompt))
            found = reply["choices"][0]["logprobs"]
            own, top = found["token_logprobs"], found["top_logprobs"]
            return [TokenScore(-own[at], own[at] >= max(top[at].values())) for at in positions]

    def _completions(self, prompt: str | list[int], new_tokens: int, **options: Any) -> Any:
        # A checkpoint's generation_config.json may turn a penalty on by default.
        return super()._completions(prompt, new_tokens, repetition_penalty=1.0, skip_special_tokens=False, **options)


@dataclass(eq=False)
class Sglang(Vllm):
    engine = "SGLang"
    reserved = 6
    forces_tokens = False

    _highest_known_id: int = -1

    def _completions(self, prompt: str | list[int], new_tokens: int, **options: Any) -> Any:
        if (highest := max(map(int, prompt))) > self._highest_known_id:  # An id outside the vocabulary kills it.
            rows = [[self._letter], [self._letter, highest]]
            reply = self.connection.post("/detokenize", model=self.model, tokens=rows, skip_special_tokens=False)
            if reply["text"][0] == reply["text"][1]:
                raise ServerError(SERVER_ERROR, f"The server's vocabulary has no token {highest}.")
            self._highest_known_id = highest
        return super()._completions(prompt, new_tokens, **options)


@dataclass(eq=False)
class LlamaServer(Server):
    engine = "llama-server"
    takes_ids = True
    concurrency = 1  # Its slots share one context, which a single long prompt fills.

    _pieces: dict[int, str] = field(default_factory=dict)

    def context(self) -> int:
        with self.checking():
            return self.connection.get("/props")["default_generation_settings"]["n_ctx"]

    def weight_bits(self) -> float:
        with self.checking():
            return 8 * self.card["meta"]["size"] / self.card["meta"]["n_params"]

    def tokenize(self, text: str) -> list[int]:
        with self.checking():
            return self.connection.post("/tokenize", content=text, add_special=False)["tokens"]

    def score(self, ids: list[int], positions: Sequence[int]) -> list[TokenScore]:
        """It scores no prompt, so each token takes a request. In rising order, each finds its prefix cached."""
        with self.checking():
            scores = {at: self._score_next(ids[:at], ids[at]) for at in sorted(set(positions))}
        return [scores[at] for at in positions]

    def _score_next(self, prefix: list[int], token: int) -> TokenScore:
        # The bias forces the token, and the probabilities that come back are those from before the bias.
        if self._is_text(token):
            forced = self._force(prefix, token, 1)
            top = forced["top_logprobs"]
        else:  # It cannot return part of a UTF-8 character, so that token is found among the whole vocabulary's.
            top = self._force(prefix, self._letter, self.card["meta"]["n_vocab"])["top_logprobs"]
            forced = {entry["id"]: entry for entry in top}[token]
        if forced["id"] != token:
            raise ServerError(SERVER_ERROR, "The server ignores logit_bias, which is needed to score a prompt.")
        return TokenScore(-forced["logprob"], top[0]["id"] == token)

    def _force(self, prefix: list[int], token: int, alternatives: int, **options: Any) -> Any:
        reply = self._completion(prefix, 1, n_probs=alternatives, logit_bias=[[token, 1000]], **options)
        self._check_read(reply["tokens_evaluated"], len(prefix))
        return reply["completion_probabilities"][0]

    def _is_text(self, token: int) -> bool:
        if token not in self._pieces:
            self._pieces[token] = self.connection.post("/detokenize", tokens=[token])["content"]
        return "\ufffd" not in self._pieces[token]

    def prefill(self, prompt: Prompt) -> None:
        """Anew, since the rounding of quantized weights depends on how the cached part was split into batches."""
        with self.checking():
            self._force(prompt.ids, self._letter, 1, cache_prompt=False)

    def _complete(self, prompt: Prompt, new_tokens: int) -> Completion:
        reply = self._completion(prompt.ids, new_tokens)
        return Completion(reply["content"], reply["tokens_evaluated"])

    def _completion(self, ids: list[int], new_tokens: int, **options: Any) -> Any:
        # With this one sampler, no penalty that the server was started with applies.
        options = {"samplers": ["temperature"], "temperature": 0, "cache_prompt": True} | options
        fields = ["content", "tokens_evaluated", "completion_probabilities"]
        return self.connection.post("/completion", prompt=ids, n_predict=new_tokens, response_fields=fields, **options)


class Ollama(Server):
    """No request sets `num_ctx` or `truncate`: what counts is what the server does for its ordinary clients."""

    engine = "Ollama"
    concurrency = 1
    ALTERNATIVES = 20

    def context(self) -> int | None:
        """Known only while the model is loaded, which a request with no prompt brings about."""
        with self.checking():
            self.connection.post("/api/generate", model=self.model, stream=False)
            loaded = self.connection.get("/api/ps")["models"]
            return next((entry.get("context_length") for entry in loaded if entry["name"] == self.model), None)

    def weight_bits(self) -> float | None:
        with self.checking():
            level = self.connection.post("/api/show", model=self.model)["details"]["quantization_level"]
            return float(bits[0]) if (bits := re.search(r"\d+", level)) else None

    def _complete(self, prompt: Prompt, new_tokens: int) -> Completion:
        options = {"num_predict": new_tokens, "temperature": 0, "repeat_penalty": 1, "presence_penalty": 0}
        asked = {"logprobs": True, "top_logprobs": self.ALTERNATIVES} if new_tokens == 1 else {}
        reply = self.connection.post(
            "/api/generate", model=self.model, prompt=prompt.text, raw=True, stream=False, options=options, **asked
        )
        first: dict[str, Any] = next(iter(reply.get("logprobs") or ()), {})
        losses = {entry["token"]: -entry["logprob"] for entry in reversed(first.get("top_logprobs", ()))}
        return Completion(reply["response"], reply["prompt_eval_count"], losses)


OWNERS: dict[str, type[Server]] = {"vllm": Vllm, "sglang": Sglang, "llamacpp": LlamaServer}


@contextmanager
def connect(url: str, served_model: str | None = None) -> Iterator[Server]:
    """Find out which engine answers at `url`. `served_model` chooses among its models, if it has several."""
    with closing(Connection(url)) as connection:
        try:
            cards = {card["id"]: card for card in connection.get("/v1/models")["data"] or ()}
        except (LookupError, TypeError) as error:
            raise UsageError(f"{connection.address} lists no models at /v1/models. Is it a model server?") from error
        card = _choose(cards, served_model, connection.address)
        kind = OWNERS.get(str(card.get("owned_by"))) or (Ollama if _is_ollama(connection) else Server)
        yield kind(connection, card)


def _choose(cards: dict[str, dict[str, Any]], name: str | None, address: str) -> dict[str, Any]:
    if not cards:
        raise UsageError(f"{address} serves no model.")
    if name is None:
        if len(cards) > 1:
            raise UsageError(f"{address} serves several models. Choose one with --served-model: {', '.join(cards)}.")
        return next(iter(cards.values()))
    if not (card := cards.get(name) or cards.get(f"{name}:latest")):
        raise unknown("served model", name, cards)
    return card


def _is_ollama(connection: Connection) -> bool:
    try:
        return "models" in connection.get("/api/ps")
    except (ServerError, TypeError):
        return False
