"""Finds a channel's credentials, and keeps them out of messages and of other programs."""

import base64
import fnmatch
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus, urlsplit

from apex_channel.net.mirror import redact
from apex_channel.net.network import stored_logins
from apex_channel.util.errors import InputError

# rattler-build's name first, then that of the server's own client.
VARIABLES = {
    "anaconda": ("ANACONDA_API_KEY", "ANACONDA_API_TOKEN"),
    "prefix": ("PREFIX_API_KEY",),
    "quetz": ("QUETZ_API_KEY",),
    "artifactory": ("ARTIFACTORY_TOKEN",),
}
LOOPBACK = ("127.0.0.1", "::1", "localhost")
S3_KEYS = ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN")
CONDA_TOKEN, BEARER, BASIC = "CondaToken", "BearerToken", "BasicHTTP"
ANACONDA_CLIENT_FOLDERS = ("~/.continuum/anaconda-client/tokens", "~/.config/binstar")
MAX_QUOTE = 300

_withheld: dict[str, str] = {}
_secrets: set[str] = set()


@dataclass(frozen=True)
class Login:
    form: str  # As rattler's store names it.
    secret: str = field(repr=False)
    source: str  # Where a message sends the user to correct it.
    user: str = ""

    def __post_init__(self) -> None:
        conceal(self.secret, self.source)
        if self.form == BASIC:
            _secrets.add(self._pair)
        elif not self.secret.isascii() or " " in self.secret:
            raise InputError(f"{self.source} holds more than a token. Copy the token again.")

    @property
    def authorization(self) -> str:
        return f"Basic {self._pair}" if self.form == BASIC else f"Bearer {self.secret}"

    def for_rattler(self) -> dict[str, Any]:
        pair = {"username": self.user, "password": self.secret}
        return {self.form: pair if self.form == BASIC else self.secret}

    @property
    def _pair(self) -> str:
        return base64.b64encode(f"{self.user}:{self.secret}".encode()).decode()


def find(kind: str, host: str, api: str) -> Login | None:
    """From the environment, else from rattler's store, else from anaconda-client's."""
    form = CONDA_TOKEN if kind in ("anaconda", "quetz") else BEARER
    for name in VARIABLES.get(kind, ()):
        if (token := variable(name)) and _is_for(kind, api):
            return Login(form, token, name)
    if found := stored(host, host.removeprefix("conda.") if kind == "anaconda" else host):
        source, entry = found
        match entry:
            case {"BasicHTTP": {"username": str(user), "password": str(password)}}:
                return Login(BASIC, password, source, user)
            case {"CondaToken": str(token)}:
                return Login(CONDA_TOKEN, token, source)
            case {"BearerToken": str(token)} | {"OAuth": {"access_token": str(token)}}:
                return Login(BEARER, token, source)
        raise InputError(f"{source} is neither a token nor a password. Run: pixi auth login {host}")
    for folder in ANACONDA_CLIENT_FOLDERS if kind == "anaconda" else ():
        file = Path(folder, f"{quote_plus(api)}.token").expanduser()
        if os.path.isfile(file):
            return Login(form, file.read_text("utf-8-sig", "replace").strip(), str(file))
    return None


def server_variable(kind: str) -> str:
    """It names the server that the environment's token is for, as it does for rattler-build."""
    return f"{kind.upper()}_SERVER_URL"


def how_to_log_in(kind: str, host: str) -> str:
    login = f"pixi auth login {host}"
    if kind not in VARIABLES:
        return f"Run: {login}"
    server = server_variable(kind)
    if held := next(filter(variable, VARIABLES[kind]), None):
        return (
            f"{held} was not sent, since {server} does not name that server. Check the channel's "
            f"host. If it is right, set {server} to its URL, or run: {login}"
        )
    return f"Set {VARIABLES[kind][0]} and {server}, or run: {login}"


def _is_for(kind: str, api: str) -> bool:
    """A token that names no server never leaves this machine."""
    if not (server := variable(server_variable(kind))):
        return urlsplit(api).hostname in LOOPBACK
    try:
        return _site(kind, server if "://" in server else f"https://{server}") == _site(kind, api)
    except ValueError:
        raise InputError(
            f"{server_variable(kind)} is not a URL. Write it like https://host"
        ) from None


def _site(kind: str, url: str) -> tuple[str, str, int | None]:
    """Its origin, less a subdomain that is a part of the same service."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    if own := {"anaconda": "api|conda", "prefix": "repo"}.get(kind):
        host = re.sub(rf"^(?:{own})\.(?=[\w-]+\.[a-z]+$)", "", host)
    return parts.scheme, host, parts.port or {"http": 80, "https": 443}.get(parts.scheme)


def stored(*keys: str) -> tuple[str, Any] | None:
    """The place and the value of the first of `keys` that `pixi auth login` has saved."""
    file, logins = stored_logins()
    wildcards = sorted((name for name in logins if name.startswith("*.")), key=len, reverse=True)
    for key in keys:
        matching = (name for name in wildcards if fnmatch.fnmatchcase(f".{key}", name))
        for name in (key, *(() if "://" in key else matching)):
            if name in logins:
                return f"the entry for {name} in {file}", logins[name]
    return None


def variable(name: str) -> str:
    """Without the line end that comes with a value read from a file."""
    return (os.environ.get(name) or _withheld.get(name, "")).strip("\ufeff \t\r\n")


def withhold(*, aws: bool) -> None:
    """Takes the credentials out of the environment that builds and tests inherit and may log."""
    names = [name for names in VARIABLES.values() for name in names]
    names += [f"{prefix}_{key}" for prefix in ("S3", "AWS")[: 1 + aws] for key in S3_KEYS]
    _withheld.update({name: os.environ.pop(name) for name in names if name in os.environ})


def conceal(secret: str, source: str) -> None:
    """Makes `scrub` hide it, in each spelling that a server might echo."""
    if not secret or not secret.isprintable():
        raise InputError(f"{source} is empty, or holds a line break. Copy the credential again.")
    escaped, encoded = json.dumps(secret)[1:-1], (quote(secret), quote(secret, safe=""))
    _secrets.update((secret, *encoded, escaped, escaped.replace("/", "\\/")))


def scrub(text: str) -> str:
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    # The query of a signed URL is as good as a credential.
    return re.sub(r"(https?://[^\s?]+)\?\S+", r"\1?***", redact(text))


def quoted(parts: Iterable[object]) -> str:
    """Words from a server or a library, as one short line that is safe to show."""
    text = scrub(" ".join(str(part) for part in parts if part))
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())[:MAX_QUOTE]
