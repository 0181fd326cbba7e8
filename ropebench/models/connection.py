"""JSON over HTTP to the one server that the user named. Its credentials stay in this file."""

import os
import ssl
import time
from base64 import b64encode
from typing import Any

import httpx

from ropebench.errors import UsageError

API_KEY = "ROPEBENCH_API_KEY"
# A long prompt's prefill can take minutes on a CPU.
TIMEOUT = httpx.Timeout(900, connect=10)
RETRY_PAUSES = (0.5, 2.0)
RETRIED = {408, 429, 500, 502, 503, 504}
MAX_MESSAGE = 300

# The statuses of cells whose requests failed.
UNREACHABLE, TIMED_OUT, SERVER_ERROR = "server-unreachable", "server-timeout", "server-error"


class ServerError(UsageError):
    """A request that failed. A sweep records its `status` and goes on."""

    def __init__(self, status: str, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Connection:
    def __init__(self, url: str) -> None:
        parsed = _parse(url)
        key = os.environ.get(API_KEY, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"{API_KEY} holds a character that no API key has. Set it again.")
        root = parsed.copy_with(userinfo=b"", query=None, fragment=None)
        self.address = str(root).rstrip("/").removesuffix("/v1")
        """The URL without credentials, fit for a message."""
        login = b64encode(f"{parsed.username}:{parsed.password}".encode()).decode() if parsed.userinfo else ""
        self._secrets = list(filter(None, (key, login, parsed.password or parsed.username, *parsed.params.values())))
        self._client = httpx.Client(
            base_url=self.address,
            params=parsed.params,
            auth=(parsed.username, parsed.password) if parsed.userinfo else None,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=TIMEOUT,
            # No proxy, .netrc or redirect: the prompts and the key go to this address alone.
            trust_env=False,
            follow_redirects=False,
            verify=ssl.create_default_context(),
        )

    def close(self) -> None:
        self._client.close()

    def get(self, path: str) -> Any:
        return self._request("GET", path, None)

    def post(self, path: str, **body: Any) -> Any:
        return self._request("POST", path, body)

    def _request(self, method: str, path: str, body: dict[str, Any] | None) -> Any:
        for pause in RETRY_PAUSES:
            try:
                return self._attempt(method, path, body)
            except ServerError as error:
                if error.status != UNREACHABLE and error.code not in RETRIED:
                    raise
            time.sleep(pause)
        return self._attempt(method, path, body)

    def _attempt(self, method: str, path: str, body: dict[str, Any] | None) -> Any:
        # The library's exceptions hold the request, with its credentials, so none is chained.
        try:
            reply = self._client.request(method, path, json=body)
        except httpx.ReadTimeout:
            raise ServerError(TIMED_OUT, f"{self.address} gave no answer within {TIMEOUT.read:g} seconds.") from None
        except httpx.HTTPError as error:
            reason = self._quoted(str(error) or type(error).__name__)
            raise ServerError(UNREACHABLE, f"Cannot reach {self.address}: {reason}. Is the server running?") from None
        if not reply.is_success:
            raise ServerError(SERVER_ERROR, self._refusal(path, reply), reply.status_code)
        try:
            return reply.json()
        except ValueError:
            raise ServerError(SERVER_ERROR, f"{self.address}{path} did not answer in JSON.", 200) from None

    def _refusal(self, path: str, reply: httpx.Response) -> str:
        if reply.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            return f"{self.address} refuses the request ({reply.status_code}). Put its API key in {API_KEY}."
        if reply.is_redirect:
            return f"{self.address} redirects to another address, which is never followed. Give that one as --url."
        try:
            body = reply.json()
            error = body.get("error", body)  # SGLang's message stands at the top, and Ollama's error is a string.
            message = error["message"] if isinstance(error, dict) else error
        except (ValueError, AttributeError, KeyError):
            message = reply.reason_phrase
        return f"{self.address}{path} answered {reply.status_code}: {self._quoted(str(message))}."

    def _quoted(self, text: str) -> str:
        """Someone else's words, on one line and without our credentials."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return " ".join(text.split())[:MAX_MESSAGE].rstrip(".")


def _parse(url: str) -> httpx.URL:
    """The error does not repeat the URL, which may hold a password."""
    try:
        parsed = httpx.URL(url.strip())
        # An unescaped / or # in a password would put the rest of it in the path.
        if parsed.scheme in ("http", "https") and parsed.host and "@" not in parsed.path + parsed.fragment:
            return parsed
    except (httpx.InvalidURL, ValueError):
        pass
    raise UsageError("--url must be a server's address, such as http://127.0.0.1:8080.")
