"""Requests to a hosted channel. A credential goes only to its own server."""

import ssl
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import httpx

from apex_channel import __version__
from apex_channel.channel.backends.retries import (
    CONNECT_SECONDS,
    SILENCE_SECONDS,
    PassingFault,
    is_passing,
    retrying,
)
from apex_channel.net.credentials import quoted
from apex_channel.net.network import Network
from apex_channel.util.errors import CredentialError, PublishError

MAX_REDIRECTS = 10
# httpx's arguments for a body. It is called for each attempt, and opens files on the stack.
Body = Callable[[ExitStack], dict[str, Any]]


class Server:
    def __init__(self, name: str, url: str, headers: dict[str, str], refusal: str) -> None:
        """`refusal` is the message for a credential that it refuses, with {} for its words."""
        self._name = name
        self._origin = _origin(httpx.URL(url))
        self._headers = headers
        self._refusal = refusal
        self._network = Network()
        self._clients: dict[str | None, httpx.Client] = {}

    def request(
        self,
        method: str,
        url: str,
        body: Body | None = None,
        *,
        expect: Collection[int] = (),
        save: Path | None = None,
        is_signed: bool = False,
    ) -> httpx.Response:
        """Raises unless it succeeds, or its status is in `expect`."""

        def attempt() -> httpx.Response:
            try:
                reply = self._follow(method, httpx.URL(url), body, save, is_signed)
            except (httpx.RequestError, httpx.InvalidURL) as error:
                reason = quoted([f"{type(error).__name__}:", error])
                lasting = httpx.InvalidURL | httpx.UnsupportedProtocol | httpx.LocalProtocolError
                if isinstance(error, lasting) or "CERTIFICATE_VERIFY" in str(error):
                    raise PublishError(
                        f"cannot reach {self._name}: {reason}\nCheck its URL, and the settings "
                        "for proxies and certificates."
                    ) from None
                raise PassingFault(reason) from None
            if reply.is_success or reply.status_code in expect:
                return reply
            if is_passing(reply.status_code):
                raise PassingFault(_words(reply), reply.headers.get("Retry-After"))
            raise self.error(reply)

        return retrying(self._name, attempt)

    def json(self, reply: httpx.Response) -> Any:
        try:
            return reply.json()
        except ValueError:
            raise self.error(reply) from None

    def error(self, reply: httpx.Response) -> PublishError:
        if reply.status_code in (401, 403):
            return CredentialError(self._refusal.replace("{}", _words(reply)))
        return PublishError(
            f"{self._name} answered {reply.request.method} {quoted([reply.url.path])} with: "
            f"{_words(reply)}\nCheck that the channel exists, its kind and URL, and its quota."
        )

    def _follow(
        self, method: str, url: httpx.URL, body: Body | None, save: Path | None, is_signed: bool
    ) -> httpx.Response:
        for _ in range(MAX_REDIRECTS):
            with ExitStack() as stack:
                options = body(stack) if body else {}
                if _origin(url) == self._origin and not is_signed:
                    options["headers"] = options.get("headers", {}) | self._headers
                client = self._client(url)
                reply = client.send(client.build_request(method, url, **options), stream=True)
                stack.enter_context(closing(reply))
                if save and reply.is_success:
                    with save.open("wb") as file:
                        file.writelines(reply.iter_bytes())
                else:
                    reply.read()
            if not reply.has_redirect_location:
                return reply
            previous, url = url, url.join(reply.headers["Location"])
            keeps_body = reply.status_code in (307, 308) and _origin(url) == _origin(previous)
            is_downgrade = (previous.scheme, url.scheme) == ("https", "http")
            if is_downgrade or (method != "GET" and not keeps_body):
                break
        raise PublishError(
            f"{self._name} redirects to {quoted([url])}, which is not followed. If the channel "
            "has moved, give its new URL."
        )

    def _client(self, url: httpx.URL) -> httpx.Client:
        proxy = self._network.proxy_for(str(url))
        if proxy not in self._clients:
            context = ssl.create_default_context(cafile=self._network.certificates)
            self._clients[proxy] = httpx.Client(
                headers={"User-Agent": f"apex-channel/{__version__}"},
                verify=self._network.verifies and context,
                proxy=proxy,
                trust_env=False,
                timeout=httpx.Timeout(SILENCE_SECONDS, connect=CONNECT_SECONDS),
            )
        return self._clients[proxy]


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _words(reply: httpx.Response) -> str:
    return quoted([reply.status_code, reply.reason_phrase, reply.text])
