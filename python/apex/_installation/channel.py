"""Finds the channel that an installation came from, and keeps its secrets out of sight."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import unquote

from apex._installation.environment import Environment, Record, listing, read_json
from apex._installation.machine import read_text

NAME = "apex-channel"


def without_secrets(text: str) -> str:
    """Take the user, the password, the token and the query out of each URL in the text."""

    def clean(found: re.Match[str]) -> str:
        url = re.sub(r"://[^?#]*@", "://", found[0])
        return re.sub(r"/t/[^/]+", "", re.split(r"[?#]", url)[0])

    return re.sub(r"\b(?:https?|s3|oci)://[^\s'\"]+", clean, text)


def as_url(location: str) -> str:
    if "://" in location:
        return location.rstrip("/")
    return Path(os.path.abspath(os.path.expanduser(location))).as_uri()


def folder_of(url: str) -> Path | None:
    return Path(unquote(url.removeprefix("file://"))) if url.startswith("file://") else None


def may_be_one(url: str) -> bool:
    """The doctor stays off the network, so only a folder can be seen to be no channel."""
    folder = folder_of(url)
    return not folder or any(os.path.isdir(folder / name) for name in ("noarch", "wheels"))


def may_hold(url: str, pattern: str) -> bool:
    folder = folder_of(url)
    return not folder or bool(listing(folder, pattern))


def of_record(record: Record | None) -> str | None:
    """Return the URL of the channel that a conda package came from."""
    found = re.fullmatch(r"(.+://.+)/(noarch|linux-\w+)/[^/]+", (record or {}).get("url") or "")
    return found[1] if found else None


def origin(env: Environment) -> str | None:
    """Return the URL that conda or pip has recorded for apex. pip records no index."""
    if recorded := of_record(env.package):
        return recorded
    for folder in env.apex.from_pip if env.apex else []:
        url = read_json(folder / "direct_url.json").get("url") or ""
        if found := re.match(r"(.+://.+)/wheels/", url):
            return found[1]
    return None


def mapping() -> str | None:
    """Return the URL that a file which conda and mamba both read gives to the channel's name."""
    for file in filter(None, (os.environ.get("CONDARC"), "~/.condarc")):
        text = re.sub(r"(?m)(^|\s)#.*", "", read_text(Path(os.path.expanduser(file))))
        section = re.search(r"(?m)^['\"]?custom_channels['\"]? *:(.*(?:\n(?:[ \t].*|\r?$))*)", text)
        entry = rf"[\s{{,]['\"]?{NAME}['\"]? *: +['\"]?(\w+://[^\s'\",}}]*)"
        if section and (found := re.search(entry, section[1])):
            return f"{found[1].removesuffix('/')}/{NAME}"
    return None
