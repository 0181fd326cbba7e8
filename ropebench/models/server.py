"""The backend that asks a running server. Only the model's config and tokenizer are on this machine."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from ropebench import __version__
from ropebench.errors import UsageError
from ropebench.files import digest, evolve
from ropebench.models.backend import NOT_FINITE, Probe, Questions, Request
from ropebench.models.connection import TIMED_OUT, UNREACHABLE, ServerError
from ropebench.models.model import Model
from ropebench.models.server_apis import TOO_LONG, TRUNCATED, LlamaServer, Prompt, Server
from ropebench.results.excerpt import TOKENIZER_TEST
from ropebench.results.records import SERVED, Machine, Response, ServerInfo
from ropebench.rope.encoding import Encoding
from ropebench.terminal import log

# The probe that identifies a server ends by repeating so many of its first tokens, and those are scored.
PROBE_TOKENS = 32
# A server's arithmetic depends a little on its batches, so two probes of it may be this many nats apart.
SAME_SERVER_GAP = 0.02
# After so many requests in a row with no answer, the remaining cells get that status without waiting for one.
MOST_UNANSWERED = 3


@dataclass(eq=False)
class ServerBackend:
    """It runs whatever setting it was started with, so it ignores the encoding of a request."""

    model: Model
    """Its fingerprint is the server's, so that no response is taken for a local one, or for another server's."""
    server: Server
    info: ServerInfo
    _unanswered: list[str] = field(default_factory=list)
    _reported: set[str] = field(default_factory=set)

    @property
    def precision(self) -> str:
        return SERVED

    @property
    def machine(self) -> Machine:
        return Machine(self.server.engine, {"ropebench": __version__})

    @property
    def concurrency(self) -> int:
        """How many requests may be under way at once."""
        return self.server.concurrency

    def answer(self, request: Request, encoding: Encoding) -> tuple[Response | str, list[str]]:
        if len(self._unanswered) >= MOST_UNANSWERED:
            return self._unanswered[-1], []
        try:
            response = self._score(request) if isinstance(request, Probe) else self._generate(request)
        except ServerError as error:
            if error.status in (UNREACHABLE, TIMED_OUT):
                self._unanswered.append(error.status)
            if error.status not in self._reported:
                self._reported.add(error.status)
                log(str(error))
            return error.status, []
        self._unanswered = []
        return response, []

    def _score(self, probe: Probe) -> Response | str:
        positions = np.concatenate(probe.groups).tolist()
        scores = iter(self.server.score(probe.tokens.tolist(), positions) if positions else ())
        groups = [list(islice(scores, len(group))) for group in probe.groups]
        losses = [math.fsum(score.loss for score in group) for group in groups]
        hits = [sum(score.ranked_first for score in group) for group in groups]
        return Response(losses, hits, list(map(len, groups))) if math.isfinite(sum(losses)) else NOT_FINITE

    def _generate(self, questions: Questions) -> Response:
        """In turn, so that a server with a prefix cache prefills the shared part once."""
        prompts = (_prompt(self.model, questions.prompt(index)) for index in range(len(questions.branches)))
        texts = (self.server.complete(*pair).text for pair in zip(prompts, questions.new_tokens, strict=True))
        return Response(outputs=list(map(questions.before_stop, texts)))


def open_server(server: Server, model: Model, span: int, known: Iterable[ServerInfo]) -> ServerBackend:
    """If the server answers as one of the `known` did, it is taken to be that one, whose responses still hold."""
    if difference := server.tokenizer_difference(TOKENIZER_TEST, model.encode(TOKENIZER_TEST)):
        raise UsageError(f"{difference} Name the model that it serves with --model, in place of {model.name}.")
    probed = _identify(server, model, span)
    info = next((each for each in known if _is_same(each, probed)), probed)
    return ServerBackend(replace(model, fingerprint=digest([SERVED, model.fingerprint, info])), server, info)


def _prompt(model: Model, ids: list[int]) -> Prompt:
    return Prompt(ids, model.tokenizer.decode(ids[ids[0] == model.bos :], skip_special_tokens=False))


def _identify(server: Server, model: Model, span: int) -> ServerInfo:
    """By as long an input as it takes, up to the span, since some settings differ only at long distances."""
    context = server.context()
    length = min(span, (context or math.inf) - server.reserved - PROBE_TOKENS)
    while True:
        try:
            losses, continuation = _probe(server, model, max(int(length), 2 * PROBE_TOKENS))
            return ServerInfo(server.engine, server.model, context, losses, continuation, server.weight_bits())
        except ServerError as error:
            if error.status not in (TOO_LONG, TRUNCATED) or length <= 2 * PROBE_TOKENS:
                raise
        length //= 2


def _probe(server: Server, model: Model, length: int) -> tuple[list[float], str]:
    """Losses where the server gives any, and otherwise the text that it generates."""
    lines = (f"Lamp {number * 7919 % 10007} burned {number * 31 % 97} hours.\n" for number in range(length // 4))
    ids = [*([] if model.bos is None else [model.bos]), *model.encode("".join(lines))][: length - PROBE_TOKENS]
    ids += ids[1 : PROBE_TOKENS + 1]
    if isinstance(server, LlamaServer):  # So that nothing that it has cached plays a part.
        server.prefill(_prompt(model, ids[:-PROBE_TOKENS]))
    if server.takes_ids:
        return [score.loss for score in server.score(ids, range(len(ids) - PROBE_TOKENS, len(ids)))], ""
    if losses := sorted(server.complete(_prompt(model, ids), 1).next_losses.values()):
        return losses, ""
    return [], server.complete(_prompt(model, ids), PROBE_TOKENS).text


def _is_same(first: ServerInfo, second: ServerInfo) -> bool:
    if evolve(first, losses=[]) != evolve(second, losses=[]) or len(first.losses) != len(second.losses):
        return False
    return math.dist(first.losses, second.losses) <= SAME_SERVER_GAP * math.sqrt(len(first.losses))
