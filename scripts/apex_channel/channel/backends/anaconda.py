"""An Anaconda server, where an owner has each file once, and a label is a view of those files."""

import asyncio
import base64
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx
from rattler.package_streaming import PackageArchive

from apex_channel.channel.backends.hosted import TAKEN, Hosted
from apex_channel.channel.backends.storage import BINARY
from apex_channel.channel.catalog import STRANDED, YANKED, Entry
from apex_channel.channel.channels import Decision, Hidden, Note, in_order
from apex_channel.channel.packages import (
    Dependencies,
    Package,
    Record,
    Records,
    is_package,
    name_parts,
)
from apex_channel.net.credentials import Login
from apex_channel.util.errors import PublishError

API_VERSION = "1.12.2"
# What the server adds to a record itself.
OWN_FIELDS = ("sha256", "md5", "size", "indexed_timestamp")


class Distribution(NamedTuple):
    record: Record
    labels: set[str]


class Anaconda(Hosted):
    """Reads through the API too, since the indexes lag behind it by minutes."""

    def headers(self, login: Login) -> dict[str, str]:
        return {"Authorization": f"token {login.secret}", "x-binstar-api-version": API_VERSION}

    def index(self) -> Records:
        label = self.target.label
        return {file: one.record for file, one in self._files.items() if label in one.labels}

    def records(self) -> Records:
        return {file: one.record for file, one in self._files.items()}

    def publish(self, entries: Sequence[Entry], new: Mapping[str, Package], note: Note) -> None:
        for name in sorted({name_parts(file)[0] for file in in_order(entries)}):
            self._require_visibility(name)
        super().publish(entries, new, note)

    def file_url(self, file: str) -> str:
        return self._url("download", file)

    def digest(self, file: str) -> str | None:
        reply = self.server.request("GET", self._url("dist", file), expect=[404])
        if not reply.is_success:
            return None
        return self.server.json(reply).get("sha256") or super().digest(file)

    def send(self, package: Package) -> httpx.Response:
        self._register(package)
        staging = {
            "distribution_type": "conda",
            "description": None,
            "attrs": {k: v for k, v in package.record.items() if k not in OWN_FIELDS},
            "channels": [self.target.label],
            "sha256": package.sha256,
        }
        reply = self._call("POST", self._url("stage", package.file), staging, *TAKEN)
        if not reply.is_success:
            return reply
        match self.server.json(reply):
            case {"post_url": str(url), "form_data": dict(fields), "dist_id": identifier}:
                fields["Content-Length"] = str(package.record["size"])
                md5 = bytes.fromhex(package.record["md5"])
                fields["Content-MD5"] = base64.b64encode(md5).decode()
            case _:
                raise self.server.error(httpx.Response(200, text="no form", request=reply.request))

        def form(stack: ExitStack) -> dict[str, Any]:
            file = stack.enter_context(package.path.open("rb"))
            return {"data": fields, "files": {"file": (package.file, file, BINARY)}}

        self.server.request("POST", url, form, is_signed=True)
        url = self._url("commit", package.file)
        return self._call("POST", url, {"dist_id": identifier}, 404, *TAKEN)

    def offer(self, file: str) -> None:
        if file not in self._files or self.target.label not in self._files[file].labels:
            self._label("POST", file, self.target.label)

    def hidden(self) -> Hidden:
        return {
            file: state
            for state in (STRANDED, YANKED)
            for file, one in self._files.items()
            if self._label_of(state) in one.labels
        }

    def hide(self, decide: Decision, reason: str, dry_run: bool) -> None:
        """Moves files between the label and two beside it, such as main-yanked."""
        ours = set(map(self._label_of, (None, YANKED, STRANDED)))
        held = {file: ours.intersection(one.labels) for file, one in self._files.items()}
        records = {file: self._files[file].record for file in held if held[file]}
        states = decide(records, self.hidden())
        if dry_run:
            return
        self.check()
        graph = Dependencies(records)
        wanted = {file: self._label_of(states.get(file)) for file in records}
        moving = [file for file in records if held[file] != {wanted[file]}]
        # A package leaves before those that it needs, and returns after them.
        moving.sort(key=lambda file: len(graph.closure(file)) * (-1 if file in states else 1))
        # A CPU build is never there without the GPU builds of its release, not even for a moment.
        moving.sort(key=lambda f: name_parts(f)[2].startswith("cpu_") * (-1 if f in states else 1))
        for file in moving:
            if wanted[file] not in held[file]:
                self._label("POST", file, wanted[file])
            for label in sorted(held[file] - {wanted[file]}):
                self._label("DELETE", file, label)

    @cached_property
    def _files(self) -> dict[str, Distribution]:
        api, owner = self.target.api, self.target.channel
        files = {}
        try:
            for package in self._get(f"{api}/packages/{owner}?package_type=conda"):
                for one in self._get(f"{api}/package/{owner}/{quote(package['name'])}")["files"]:
                    if is_package(file := one["basename"]):
                        files[file] = Distribution(_record(file, one), set(one["labels"]))
        except (KeyError, TypeError):
            raise PublishError(f"{api} does not answer as Anaconda does. Check the URL.") from None
        return files

    def _register(self, package: Package) -> None:
        """Creates the package's page and its release, and leaves alone those that exist."""
        name, version, _ = name_parts(package.file)
        about = {
            "summary": asyncio.run(_summary(package)),
            "license": package.record.get("license"),
        }
        attributes = {"name": name, "package_types": ["conda"], **about}
        page = {"publish": False, "public_attrs": attributes}
        if self.target.visibility:
            page["public"] = self.target.visibility == "public"
        release: dict[str, Any] = {
            "requirements": [],
            "announce": False,
            "description": None,
            **about,
        }
        api, owner = self.target.api, self.target.channel
        for url, content in (
            (f"{api}/package/{owner}/{name}", page),
            (f"{api}/release/{owner}/{name}/{version}", release),
        ):
            if not self.server.request("GET", url, expect=[404]).is_success:
                self._call("POST", url, content, 409)
        self._require_visibility(name)  # A server may not grant what a new page has asked for.

    def _require_visibility(self, name: str) -> None:
        """It belongs to all versions of a package, so that of one that exists is never changed."""
        if not (wanted := self.target.visibility):
            return
        url = f"{self.target.api}/package/{self.target.channel}/{name}"
        reply = self.server.request("GET", url, expect=[404])
        if reply.is_success and self.server.json(reply).get("public") != (wanted == "public"):
            raise PublishError(
                f"{name} in {self.name} is not {wanted}, so it was not sent. Change that in the "
                "package's settings on the server, or leave out --visibility."
            )

    def _label(self, method: str, file: str, label: str) -> None:
        name, version, _ = name_parts(file)
        url = f"{self.target.api}/channels/{self.target.channel}/{label}"
        self._call(method, url, {"package": name, "version": version, "basename": file})

    def _label_of(self, state: str | None) -> str:
        return f"{self.target.label}-{state}" if state else self.target.label

    def _url(self, verb: str, file: str) -> str:
        name, version, _ = name_parts(file)
        return f"{self.target.api}/{verb}/{self.target.channel}/{name}/{version}/{file}"

    def _get(self, url: str) -> Any:
        return self.server.json(self.server.request("GET", url))

    def _call(self, method: str, url: str, content: object, *expect: int) -> httpx.Response:
        return self.server.request(method, url, lambda _: {"json": content}, expect=expect)


def _record(file: str, distribution: Any) -> Record:
    name, version, build = name_parts(file)
    own = {"name": name, "version": version, "build": build, "sha256": distribution.get("sha256")}
    return {**distribution["attrs"], **own}


async def _summary(package: Package) -> str | None:
    archive = await PackageArchive.from_path(package.path)
    has_about = await archive.read_file("info/about.json")
    return (await archive.about_json()).summary if has_about else None
