"""Channels behind a web server. A credential goes only to the server that it is for."""

import ssl
from abc import abstractmethod
from collections.abc import Collection
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import httpx

from apex_channel import __version__
from apex_channel.channel.backends import retries
from apex_channel.channel.backends.static import BINARY
from apex_channel.channel.catalog import CATALOG, Catalog
from apex_channel.channel.channels import Channel, Note, Publication, Staged
from apex_channel.channel.packages import INDEX, SUBDIRS, Records, parse_index, records_of
from apex_channel.channel.targets import HOSTED, Target
from apex_channel.net import credentials
from apex_channel.net.credentials import Login, quoted
from apex_channel.net.network import Network
from apex_channel.util.errors import InputError, PublishError
from apex_channel.util.platforms import ARM

MAX_REDIRECTS = 10
# What a server may answer to a name that is taken. Artifactory calls it a lack of permission.
TAKEN = (403, 409)


class Remote(Channel):
    def __init__(self, target: Target) -> None:
        self.name = target.name
        self.target = target
        self.login = credentials.find(target.kind, target.host, target.api)
        self._origin = _origin(httpx.URL(target.api or target.url))
        self._network = Network()
        self._clients: dict[str | None, httpx.Client] = {}

    def headers(self, login: Login) -> dict[str, str]:
        return {"Authorization": login.authorization}

    def file_url(self, file: str) -> str:
        return f"{self.target.url}/{file}"

    def index(self) -> Records:
        return self._index

    def digest(self, file: str) -> str | None:
        # The index may lag behind the files.
        return self.index().get(file, {}).get("sha256") or super().digest(file)

    def fetch(self, file: str, path: Path) -> bool:
        return self.request("GET", self.file_url(file), expect=[404], save=path).is_success

    def request(
        self, method: str, url: str, expect: Collection[int] = (), **options: Any
    ) -> httpx.Response:
        """Raises unless it succeeds, or its status is in `expect`. The options are `_follow`'s."""

        def attempt() -> httpx.Response:
            try:
                reply = self._follow(method, httpx.URL(url), **options)
            except (httpx.RequestError, httpx.InvalidURL) as error:
                reason = quoted([f"{type(error).__name__}:", error])
                lasting = httpx.InvalidURL | httpx.UnsupportedProtocol | httpx.LocalProtocolError
                if isinstance(error, lasting) or "CERTIFICATE_VERIFY" in str(error):
                    raise PublishError(
                        f"cannot reach {self.name}: {reason}\nCheck its URL, and the settings "
                        "for proxies and certificates."
                    ) from None
                raise retries.TransientError(reason) from None
            if reply.is_success or reply.status_code in expect:
                return reply
            if retries.is_transient(reply.status_code):
                raise retries.TransientError(_words(reply), reply.headers.get("Retry-After"))
            raise self.error(reply)

        return retries.retrying(self.name, attempt)

    def error(self, reply: httpx.Response) -> PublishError:
        if reply.status_code in (401, 403):
            return self.refusal(_words(reply))
        return PublishError(
            f"{self.name} answered {reply.request.method} {quoted([reply.url.path])} with: "
            f"{_words(reply)}\nCheck that the channel exists, its kind and URL, and its quota."
        )

    def refusal(self, reason: str) -> PublishError:
        if self.login is None:
            remedy = credentials.how_to_log_in(self.target.kind, self.target.host)
            return PublishError(f"{self.name} needs a credential: {reason}. {remedy}")
        return PublishError(
            f"{self.name} refused the credential from {self.login.source}: {reason}\n"
            "Check that it is current, and that the channel exists and lets it read and write."
        )

    @cached_property
    def _index(self) -> Records:
        records: Records = {}
        for subdir in reversed(SUBDIRS):
            absent = [403, 404] if subdir == ARM else [404]  # A public bucket gives the first.
            reply = self.request("GET", self.file_url(f"{subdir}/{INDEX}"), expect=absent)
            if reply.is_success:
                if (content := parse_index(reply.content)) is None:
                    raise self.error(reply)
                records |= records_of(content, subdir)
        return records

    def _follow(
        self,
        method: str,
        url: httpx.URL,
        save: Path | None = None,
        is_signed: bool = False,
        **body: Any,
    ) -> httpx.Response:
        """`body` goes to httpx, whose own redirects would take a key's header to another host."""
        for _ in range(MAX_REDIRECTS):
            if "content" in body:
                body["content"].seek(0)
            client = self._client(url)
            request = client.build_request(method, url, **body)
            if self.login and _origin(url) == self._origin and not is_signed:
                request.headers.update(self.headers(self.login))
            with closing(client.send(request, stream=True)) as reply:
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
            f"{self.name} redirects to {quoted([url])}, which is not followed. If the channel "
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
                timeout=httpx.Timeout(retries.SILENCE_SECONDS, connect=retries.CONNECT_SECONDS),
            )
        return self._clients[proxy]


class Web(Remote):
    """Any channel, read as a client would."""

    def headers(self, login: Login) -> dict[str, str]:
        return {} if login.form == credentials.CONDA_TOKEN else super().headers(login)

    def file_url(self, file: str) -> str:
        url = httpx.URL(super().file_url(file))
        if self.login and self.login.form == credentials.CONDA_TOKEN:
            url = url.copy_with(path=f"/t/{self.login.secret}{url.path}")
        return str(url)

    def catalog(self) -> Catalog:
        reply = self.request("GET", self.file_url(CATALOG), expect=[403, 404])
        if reply.status_code == 403:
            raise PublishError(
                f"{self.name} answered 403 for {CATALOG}, so its records of failed tests and yanks "
                f"are unknown. Let that file be read, or run: pixi auth login {self.target.host}\n"
                "S3 also answers so for a file that it lacks, unless the reader may list the "
                "bucket: allow s3:ListBucket, or give the channel as s3://BUCKET/PATH."
            )
        return Catalog.parse(reply.content, self.name) if reply.is_success else super().catalog()

    def check(self) -> None:
        raise InputError(
            f"{self.name} can only be read. To publish there, start its URL with the kind of its "
            f"server: s3://, {'://, '.join(HOSTED)}://"
        )

    def publish(self, publication: Publication, note: Note) -> None:
        self.check()


class Hosted(Remote):
    @abstractmethod
    def send(self, package: Staged, body: BinaryIO) -> httpx.Response:
        """The reply, if it is a success or one of TAKEN."""

    def offer(self, file: str) -> None:
        """Puts a package that the server has already into this channel."""

    def check(self) -> None:
        if self.login is None:
            raise self.refusal("none was found")
        self.index()

    def publish(self, publication: Publication, note: Note) -> None:
        for file, sha in publication.hashes.items():
            if package := publication.new.get(file):
                with package.path.open("rb") as body:
                    reply = self.send(package, body)
                # Another publisher came first, or an attempt whose reply was lost.
                if not reply.is_success and self.absent({file: sha}):
                    raise self.error(reply)
                note(f"sent {file}")
                if reply.is_success:
                    continue
            self.offer(file)


class Prefix(Hosted):
    def send(self, package: Staged, body: BinaryIO) -> httpx.Response:
        headers = {"X-File-Name": package.path.name, "X-File-SHA256": package.sha256}
        headers["Content-Length"] = str(package.record["size"])
        url = f"{self.target.api}/api/v1/upload/{self.target.channel}"
        files = {"file": (package.path.name, body, BINARY, headers)}
        return self.request("POST", url, TAKEN, files=files)


class Quetz(Hosted):
    def headers(self, login: Login) -> dict[str, str]:
        return {"X-API-Key": login.secret}

    def send(self, package: Staged, body: BinaryIO) -> httpx.Response:
        url = f"{self.target.api}/api/channels/{self.target.channel}/upload"
        url += f"/{package.path.name}?force=false&sha256={package.sha256}"
        return self.request("POST", url, TAKEN, content=body, headers={"Content-Type": BINARY})


class Artifactory(Hosted):
    def send(self, package: Staged, body: BinaryIO) -> httpx.Response:
        # It has no conditional write, so the last look comes as late as it can.
        if not self.absent({package.file: package.sha256}):
            return httpx.Response(409)
        headers = {"X-Checksum-Sha256": package.sha256, "X-Checksum": package.record["md5"]}
        headers["Content-Type"] = BINARY
        url = self.file_url(package.file)
        return self.request("PUT", url, TAKEN, content=body, headers=headers)


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _words(reply: httpx.Response) -> str:
    return quoted([reply.status_code, reply.reason_phrase, reply.text])
