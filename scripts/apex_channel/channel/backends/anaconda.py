"""An Anaconda server, where an owner has each file once, and a label is a view of those files."""

import asyncio
import base64
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import quote

import httpx
from rattler.package_streaming import PackageArchive

from apex_channel.channel.backends.hosted import TAKEN, Hosted
from apex_channel.channel.backends.static import BINARY
from apex_channel.channel.catalog import STRANDED, YANKED, Hidden
from apex_channel.channel.channels import Decision, Note, Publication, Staged
from apex_channel.channel.packages import Dependencies, Record, Records, is_package, name_parts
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

    def publish(self, publication: Publication, note: Note) -> None:
        for name in sorted({name_parts(file)[0] for file in publication.hashes}):
            self._require_visibility(name)
        super().publish(publication, note)

    def file_url(self, file: str) -> str:
        return self._url("download", file)

    def digest(self, file: str) -> str | None:
        found = self._get(self._url("dist", file), 404)
        return None if found is None else found.get("sha256") or super().digest(file)

    def send(self, package: Staged, body: BinaryIO) -> httpx.Response:
        self._register(package)
        staging = {
            "distribution_type": "conda",
            "description": None,
            "attrs": {k: v for k, v in package.record.items() if k not in OWN_FIELDS},
            "channels": [self.target.label],
            "sha256": package.sha256,
        }
        reply = self.request("POST", self._url("stage", package.file), TAKEN, json=staging)
        if not reply.is_success:
            return reply
        match self._json(reply):
            case {"post_url": str(url), "form_data": dict(fields), "dist_id": identifier}:
                fields["Content-Length"] = str(package.record["size"])
                md5 = bytes.fromhex(package.record["md5"])
                fields["Content-MD5"] = base64.b64encode(md5).decode()
            case _:
                raise self.error(httpx.Response(200, text="no form", request=reply.request))
        files = {"file": (package.file, body, BINARY)}
        self.request("POST", url, data=fields, files=files, is_signed=True)
        url = self._url("commit", package.file)
        return self.request("POST", url, (404, *TAKEN), json={"dist_id": identifier})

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

    def _register(self, package: Staged) -> None:
        """Creates the package's page and its release, and leaves alone those that exist."""
        name, version, _ = name_parts(package.file)
        summary = asyncio.run(_summary(package))
        about = {"summary": summary, "license": package.record.get("license")}
        attributes = {"name": name, "package_types": ["conda"], **about}
        page = {"publish": False, "public_attrs": attributes}
        if self.target.visibility:
            page["public"] = self.target.visibility == "public"
        release = {"requirements": (), "announce": False, "description": None, **about}
        for url, content in (
            (self._api("package", name), page),
            (self._api("release", name, version), release),
        ):
            if not self.request("GET", url, [404]).is_success:
                self.request("POST", url, [409], json=content)
        self._require_visibility(name)  # A server may not grant what a new page has asked for.

    def _require_visibility(self, name: str) -> None:
        """It belongs to all versions of a package, so that of one that exists is never changed."""
        wanted = self.target.visibility
        page = self._get(self._api("package", name), 404) if wanted else None
        if page is not None and page.get("public") != (wanted == "public"):
            raise PublishError(
                f"{name} in {self.name} is not {wanted}, so it was not sent. Change that in the "
                "package's settings on the server, or leave out --visibility."
            )

    def _label(self, method: str, file: str, label: str) -> None:
        name, version, _ = name_parts(file)
        content = {"package": name, "version": version, "basename": file}
        self.request(method, self._api("channels", label), json=content)

    def _label_of(self, state: str | None) -> str:
        return f"{self.target.label}-{state}" if state else self.target.label

    def _api(self, verb: str, *path: str) -> str:
        return "/".join([self.target.api, verb, self.target.channel, *path])

    def _url(self, verb: str, file: str) -> str:
        return self._api(verb, *name_parts(file)[:2], file)

    def _get(self, url: str, *expect: int) -> Any:
        reply = self.request("GET", url, expect)
        return self._json(reply) if reply.is_success else None

    def _json(self, reply: httpx.Response) -> Any:
        try:
            return reply.json()
        except ValueError:
            raise self.error(reply) from None


def _record(file: str, distribution: Any) -> Record:
    name, version, build = name_parts(file)
    own = {"name": name, "version": version, "build": build, "sha256": distribution.get("sha256")}
    return {**distribution["attrs"], **own}


async def _summary(package: Staged) -> str | None:
    archive = await PackageArchive.from_path(package.path)
    has_about = await archive.read_file("info/about.json")
    return (await archive.about_json()).summary if has_about else None
