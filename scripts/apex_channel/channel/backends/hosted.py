"""Servers that take uploads, and keep their indexes themselves."""

from abc import abstractmethod
from typing import BinaryIO

import httpx

from apex_channel.channel.backends.static import BINARY
from apex_channel.channel.backends.web import Remote
from apex_channel.channel.channels import Note, Publication, Staged
from apex_channel.net.credentials import Login

# What a server may answer to a name that is taken. Artifactory calls it a lack of permission.
TAKEN = (403, 409)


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
        return self.request(
            "POST", url, TAKEN, files={"file": (package.path.name, body, BINARY, headers)}
        )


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
        return self.request(
            "PUT", self.file_url(package.file), TAKEN, content=body, headers=headers
        )
