"""A channel's URL, taken apart into what may be shown and what may not."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from apex_channel.util.errors import InputError

SCHEMES = ("https", "http", "file", "oci", "s3", "gcs")
CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|(?<=/t/)[^/\s]+(?=/)")


def redact(text: str) -> str:
    """Hides the passwords and tokens in the URLs of a text."""
    return CREDENTIALS.sub(lambda found: "***@" if found[0].endswith("@") else "***", text)


@dataclass(frozen=True)
class Mirror:
    url: str  # With no password and no token.
    scheme: str
    host: str
    private_url: str = field(repr=False)
    authentication: dict[str, Any] = field(repr=False)  # In the form of rattler's file.

    @staticmethod
    def parse(text: str, place: str) -> "Mirror":
        if text.startswith(("/", "~")):
            text = Path(text).expanduser().as_uri()
        text = text.rstrip("/")
        try:
            parts = urlsplit(text)
            is_sound = parts.scheme == "file" or (parts.hostname and parts.port != 0)
        except ValueError:
            is_sound = False
        if not is_sound or parts.scheme not in SCHEMES or re.search(r"[\s?#]", text):
            # The value is not repeated, since it may hold a password.
            raise InputError(
                f"{place}: not the URL of a channel. Write it like https://host/path, with no "
                "query, and percent-encode any / ? # or space in a password."
            )
        path = parts.path
        authentication: dict[str, Any] = {}
        if parts.scheme != "file" and (token := re.match(r"/t/([^/]+)", path)):
            path, authentication = path[token.end() :], {"CondaToken": token[1]}
        if parts.username is not None:
            login = {"username": unquote(parts.username), "password": unquote(parts.password or "")}
            authentication = {"BasicHTTP": login}
        url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        return Mirror(url, parts.scheme, parts.hostname or "", text, authentication)
