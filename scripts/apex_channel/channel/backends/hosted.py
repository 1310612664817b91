"""Channels behind a web server, which keeps their indexes itself."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx

from apex_channel.channel.backends.server import Server
from apex_channel.channel.backends.storage import BINARY
from apex_channel.channel.catalog import CATALOG, Catalog, Entry
from apex_channel.channel.channels import Channel, Note, absent, in_order
from apex_channel.channel.packages import INDEX, SUBDIRS, Package, Records, parse_index, records_of
from apex_channel.channel.targets import HOSTED, Target
from apex_channel.net import credentials
from apex_channel.net.credentials import Login
from apex_channel.util.errors import CredentialError, InputError
from apex_channel.util.files import scratch_folder, sha256

# What a server may answer to a name that is taken. Artifactory calls it a lack of permission.
TAKEN = (403, 409)


class Remote(Channel):
    def __init__(self, target: Target) -> None:
        self.name = target.name
        self.target = target
        self.login = credentials.find(target.kind, target.host, target.api)
        remedy = credentials.how_to_log_in(target.kind, target.host)
        self._need = f"{self.name} needs a credential: {{}}. {remedy}"
        refusal = self.login and (
            f"{self.name} refused the credential from {self.login.source}: {{}}\n"
            "Check that it is current, and that the channel exists and lets it read and write."
        )
        headers = self.headers(self.login) if self.login else {}
        self.server = Server(self.name, target.api or target.url, headers, refusal or self._need)

    def headers(self, login: Login) -> dict[str, str]:
        return {"Authorization": login.authorization}

    def index(self) -> Records:
        return self._index

    def digest(self, file: str) -> str | None:
        if sha := self.index().get(file, {}).get("sha256"):
            return sha
        with scratch_folder() as scratch:  # The index may lag behind the files.
            return sha256(scratch / "package") if self.fetch(file, scratch / "package") else None

    def fetch(self, file: str, path: Path) -> bool:
        return self.server.request("GET", self.file_url(file), expect=[404], save=path).is_success

    def file_url(self, file: str) -> str:
        return f"{self.target.url}/{file}"

    def check(self) -> None:
        if self.login is None:
            raise CredentialError(self._need.replace("{}", "none was found"))
        self.index()

    @cached_property
    def _index(self) -> Records:
        records: Records = {}
        for subdir in reversed(SUBDIRS):
            reply = self.server.request("GET", self.file_url(f"{subdir}/{INDEX}"), expect=[404])
            if reply.is_success:
                if (content := parse_index(reply.content)) is None:
                    raise self.server.error(reply)
                records |= records_of(content, subdir)
        return records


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
        reply = self.server.request("GET", self.file_url(CATALOG), expect=[403, 404])
        if reply.status_code == 403:
            raise CredentialError(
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

    def publish(self, entries: Sequence[Entry], new: Mapping[str, Package], note: Note) -> None:
        self.check()


class Hosted(Remote):
    @abstractmethod
    def send(self, package: Package) -> httpx.Response:
        """The reply, if it is a success or one of TAKEN."""

    def offer(self, file: str) -> None:
        """Puts a package that the server has already into this channel."""

    def publish(self, entries: Sequence[Entry], new: Mapping[str, Package], note: Note) -> None:
        for file, sha in in_order(entries).items():
            if file in new:
                reply = self.send(new[file])
                # Another publisher came first, or an attempt whose reply was lost.
                if not reply.is_success and absent({file: sha}, self):
                    raise self.server.error(reply)
                note(f"sent {file}")
                if reply.is_success:
                    continue
            self.offer(file)


class Prefix(Hosted):
    def send(self, package: Package) -> httpx.Response:
        name = Path(package.file).name
        headers = {"X-File-Name": name, "X-File-SHA256": package.sha256}
        headers["Content-Length"] = str(package.record["size"])

        def form(stack: ExitStack) -> dict[str, Any]:
            file = stack.enter_context(package.path.open("rb"))
            return {"files": {"file": (name, file, BINARY, headers)}}

        url = f"{self.target.api}/api/v1/upload/{self.target.channel}"
        return self.server.request("POST", url, form, expect=TAKEN)


class Quetz(Hosted):
    def headers(self, login: Login) -> dict[str, str]:
        return {"X-API-Key": login.secret}

    def send(self, package: Package) -> httpx.Response:
        url = f"{self.target.api}/api/channels/{self.target.channel}/upload"
        url += f"/{Path(package.file).name}?force=false&sha256={package.sha256}"
        return self.server.request("POST", url, lambda s: _raw(package, s, {}), expect=TAKEN)


class Artifactory(Hosted):
    def send(self, package: Package) -> httpx.Response:
        # It has no conditional write, so the last look comes as late as it can.
        if not absent({package.file: package.sha256}, self):
            return httpx.Response(409)
        headers = {"X-Checksum-Sha256": package.sha256, "X-Checksum": package.record["md5"]}
        url = self.file_url(package.file)
        return self.server.request("PUT", url, lambda s: _raw(package, s, headers), expect=TAKEN)


def _raw(package: Package, stack: ExitStack, headers: dict[str, str]) -> dict[str, Any]:
    file = stack.enter_context(package.path.open("rb"))
    return {"content": file, "headers": {"Content-Type": BINARY, **headers}}
