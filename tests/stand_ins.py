"""Servers on loopback that answer as vLLM 0.36 and SGLang 1.0 do, errors included, written from their source.

Plain Transformers computes the numbers, from the config overrides of an exported command line.
"""

import inspect
import json
import shlex
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from helpers import plain_transformers
from tokenizers import Tokenizer
from transformers import LlamaForCausalLM

from ropebench.models.configs import BUNDLED

CACHE = "cache" if "cache" in inspect.signature(LlamaForCausalLM.forward).parameters else "past_key_values"


def other_tokenizer():
    """The bundled one, with fewer merges."""
    fields = json.loads((BUNDLED / "tokenizer.json").read_text())
    del fields["model"]["merges"][100:]
    return Tokenizer.from_str(json.dumps(fields))


class RefusedError(Exception):
    pass


class OpenAI:
    """Takes only text, and gives no probabilities."""

    owner, reserved, auto_truncates = "someone", 0, False

    def __init__(self, overrides=None, context=4096, key=None, folder=BUNDLED):
        self.network, self.context, self.key = plain_transformers(folder, overrides or {}), context, key
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.names, self.requests, self.failures = ["the-model"], [], []

    @classmethod
    def started_by(cls, line, **options):
        *_, overrides, _, context = shlex.split(line)
        return cls(json.loads(overrides), int(context), **options)

    def error(self, message, code):
        return {"error": {"message": message, "type": "BadRequestError", "param": None, "code": code}}

    def handle(self, path, authorization, body):
        self.requests.append((path, authorization, body))
        if self.key and authorization != f"Bearer {self.key}" and self.guards(path):
            return 401, {"error": "Unauthorized"}
        if path == "/v1/completions" and self.failures and (failure := self.failures.pop(0)):
            return failure, self.error(f"Failed, for the client with {authorization}", failure)
        if not (route := getattr(self, path.replace("/", "_"), None)):
            return 404, {"detail": "Not Found"}
        try:
            return 200, route(**body)
        except RefusedError as refusal:
            return 400, self.error(str(refusal), 400)

    def guards(self, path):
        return True

    def _v1_models(self):
        stated = {} if type(self) is OpenAI else {"max_model_len": self.context}
        return {"object": "list", "data": [{"id": name, "owned_by": self.owner} | stated for name in self.names]}

    def too_long(self, count):
        return f"This model's maximum context length is {self.context} tokens. However, your prompt contains {count}."

    def check_ids(self, ids):
        raise RefusedError("prompt must be a string")

    @torch.no_grad()
    def _v1_completions(self, model, prompt, max_tokens, temperature, echo=False, logprobs=None, **more):
        assert model in self.names and temperature == 0
        ids = self.tokenizer.encode(prompt).ids if isinstance(prompt, str) else self.check_ids(prompt)
        if len(ids) > (room := self.context - max(max_tokens, self.reserved)):
            if not self.auto_truncates:
                raise RefusedError(self.too_long(len(ids)))
            ids = ids[:room]
        tokens, cache, rows = list(ids), None, []
        for step in range(max_tokens):
            found = self.network(torch.tensor([tokens[-1:] if step else tokens]), **{CACHE: cache}, use_cache=True)
            cache = found.past_key_values
            rows.append(found.logits[0].log_softmax(-1))
            tokens += more.get("allowed_token_ids") or [rows[-1][-1].argmax().item()]
        choice = {"text": self.tokenizer.decode(tokens[0 if echo else len(ids) :]), "logprobs": None}
        if echo and logprobs and type(self) is not OpenAI:
            table = torch.cat(rows)
            own, best = table[range(len(table)), tokens[1:]].tolist(), table.max(-1).values.tolist()
            top = [self.top_logprobs(*pair) for pair in zip(own, best, strict=True)]
            choice["logprobs"] = {"token_logprobs": [None, *own], "top_logprobs": [None, *top]}
        return {"choices": [choice], "usage": {"prompt_tokens": len(ids), "completion_tokens": max_tokens}}


class Vllm(OpenAI):
    owner = "vllm"

    def guards(self, path):
        return path.startswith("/v1")

    def _tokenize(self, prompt, **_):
        ids = self.tokenizer.encode(prompt).ids
        return {"tokens": ids, "count": len(ids), "max_model_len": self.context}

    def check_ids(self, ids):
        if max(ids) >= self.tokenizer.get_vocab_size():
            raise RefusedError(f"Token id {max(ids)} is out of vocabulary")
        return ids

    def top_logprobs(self, own, best):
        return {"own": own} | ({"best": best} if best > own else {})


class Sglang(Vllm):
    owner, reserved, killed = "sglang", 6, False
    guards = OpenAI.guards

    def error(self, message, code):
        return {"object": "error", "message": message, "type": "BadRequestError", "param": None, "code": code}

    def too_long(self, count):
        return f"Input length ({count} tokens) exceeds the maximum allowed length ({self.context - 6} tokens)."

    def _detokenize(self, tokens, **_):
        return {"text": [self.tokenizer.decode(Vllm.check_ids(self, row)) for row in tokens]}

    def check_ids(self, ids):
        self.killed |= max(ids) >= self.tokenizer.get_vocab_size()
        return ids

    def top_logprobs(self, own, best):
        return {"best": best}


@contextmanager
def serving(engine):
    """Yield the URL at which `engine.handle` answers."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            code, reply, *headers = engine.handle(self.path.partition("?")[0], self.headers["Authorization"], body)
            self.send_response(code)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
