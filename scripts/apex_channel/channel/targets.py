"""Turns what a user typed for a channel into where it is read and where it is written."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

from apex_channel.net import credentials
from apex_channel.net.network import Access
from apex_channel.util.errors import InputError, did_you_mean
from apex_channel.util.files import display

FOLDER, S3, WEB = "folder", "s3", "web"
HOSTED = ("anaconda", "prefix", "quetz", "artifactory")
MAIN_LABEL = "main"
VISIBILITIES = ("public", "private")
SCHEMES = ("file", "s3", "http", "https", *HOSTED, *(f"{kind}+http" for kind in HOSTED))
PLAIN_URL = re.compile(r"[\w+]+://[\w.:\[\]-]+(/(?!\.\.?(/|$))[\w.~%+=-]+)*/*", re.ASCII)


@dataclass(frozen=True)
class Target:
    """No field holds a secret."""

    kind: str  # FOLDER, S3, WEB (which can only be read), or one of HOSTED.
    name: str  # For messages.
    url: str  # For a solver.
    folder: Path | None = None
    api: str = ""  # Of a hosted channel: where its server takes requests.
    channel: str = ""  # Its name there, or its owner's.
    label: str = MAIN_LABEL
    visibility: str | None = None  # One of VISIBILITIES, if the user has asked for it.

    @staticmethod
    def of_folder(folder: Path) -> "Target":
        return Target(FOLDER, display(folder), folder.absolute().as_uri(), folder)

    @property
    def host(self) -> str:
        """For S3, the bucket."""
        return urlsplit(self.url).hostname or ""

    def access(self) -> Access:
        """What `Network` must be given, so that py-rattler can read `url`."""
        if self.kind == S3:
            from apex_channel.net.s3_settings import Settings  # botocore is slow to import.

            return Settings.find(self.host).access()
        login = None if self.folder else credentials.find(self.kind, self.host, self.api)
        return Access({self.host: login.for_rattler()} if login else {})


def parse_target(text: str) -> Target:
    """Raises InputError. No message repeats a URL, since that may hold a password."""
    if "://" not in text:
        if re.match(rf"({'|'.join(map(re.escape, SCHEMES))}):", text) and not os.path.exists(text):
            raise InputError('a URL needs "://" after its scheme. Start a folder\'s path with "./"')
        if re.match(r"[^/]+:", text) and not os.path.exists(text):  # As scp tells them apart.
            raise InputError(
                "that names a folder on another machine, which cannot be written from here. Mount "
                'it, or publish to a local folder and copy that. Start a local path with "./"'
            )
        return Target.of_folder(parse_folder(text))
    text = text.strip()
    if text.lower().startswith("file:///"):
        return Target.of_folder(parse_folder(unquote(text[len("file://") :])))
    parts = _split(text)
    segments = parts.path.strip("/").split("/") if parts.path.strip("/") else []
    url = "/".join([f"{parts.scheme}://{parts.netloc}", *segments])
    if parts.scheme == S3:
        return Target(S3, url, url)
    kind, _, transport = parts.scheme.partition("+")
    if kind not in HOSTED:
        return Target(WEB, url, url)
    return _hosted(kind, url, f"{transport or 'https'}://{parts.netloc}", segments)


def parse_folder(text: str) -> Path:
    if "://" in text or not text:
        raise InputError("expected the path of a folder")
    path = Path(text).expanduser().resolve()
    existing = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
    if not existing.is_dir():
        raise InputError(f"{existing} is a file; give the path of a folder")
    return path


def _split(text: str) -> SplitResult:
    scheme = text.partition("://")[0].lower()
    if scheme not in SCHEMES[1:]:
        raise InputError(
            f"unknown kind of channel.{did_you_mean(scheme, SCHEMES[1:])} Give a folder, or a URL "
            f"that starts with file:///, s3://, https://, {'://, '.join(HOSTED)}://"
        )
    if re.search(r"[@?#]|/t/", text):
        raise InputError(
            "a channel's URL must hold no password, token or query, since other users can read a "
            "command line. Put the credential in the environment, or run: pixi auth login"
        )
    try:
        parts = urlsplit(text)
        if PLAIN_URL.fullmatch(text) and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise InputError(f"not the URL of a channel. Write it like {scheme}://host/channel")


def _anaconda_services(server: str) -> tuple[str, str]:
    """Its API and its channels: subdomains where it has a whole domain, and otherwise paths."""
    if found := re.fullmatch(r"https://(?:api\.|conda\.)?([\w-]+\.[a-z]+)", server):
        return f"https://api.{found[1]}", f"https://conda.{found[1]}"
    return f"{server}/api", f"{server}/conda"


def _hosted(kind: str, name: str, server: str, segments: list[str]) -> Target:
    if kind == "anaconda":
        match segments:
            case [owner]:
                label = MAIN_LABEL
            case [owner, label] | [owner, "label", label] if label != "label":
                pass
            case _:
                raise InputError("write that channel like anaconda://HOST/OWNER/LABEL")
        api, channels = _anaconda_services(server)
        url = f"{channels}/{owner}" + ("" if label == MAIN_LABEL else f"/label/{label}")
        return Target(kind, name, url, api=api, channel=owner, label=label)
    if not segments:
        raise InputError(f"the URL names no channel. Write it like {kind}://host/CHANNEL")
    if kind == "prefix":
        api = server.replace("://repo.", "://", 1)  # That subdomain only serves files.
        channel = "/".join(segments[1:] if segments[0] == "channels" and segments[1:] else segments)
        return Target(kind, name, f"{api}/{channel}", api=api, channel=channel)
    *base, channel = segments
    if kind == "quetz":
        api = "/".join([server, *(base[:-1] if base[-1:] == ["get"] else base)])
        return Target(kind, name, f"{api}/get/{channel}", api=api, channel=channel)
    api = "/".join([server, *base])
    return Target(kind, name, f"{api}/{channel}", api=api, channel=channel)
