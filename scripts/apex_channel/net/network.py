"""The user's mirrors, proxies and certificates, in the form that each program reads.

conda, pixi and the environment each have a place for these, and each program looks in only
some of them. They are read here once, so that solving, installing and building all agree.
"""

import hashlib
import json
import os
import re
import tempfile
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import rattler
from rattler.exceptions import ConfigError

from apex_channel.net.conda_config import CondaConfig, Setting, read_conda_config
from apex_channel.net.mirror import Mirror, redact
from apex_channel.util.errors import InputError
from apex_channel.util.files import replacing
from apex_channel.util.layout import tools_folder

UPSTREAM_CHANNEL = "conda-forge"
PUBLIC_URL = rattler.Channel(UPSTREAM_CHANNEL).base_url.rstrip("/")
# The words that ssl_verify takes in place of a path.
VERIFY = ("true", "yes", "on", "y", "1", "truststore", "<system>")
DO_NOT_VERIFY = ("false", "no", "off", "n", "0", "<false>")
VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
# Those of Debian, Fedora, SUSE and Arch. rattler finds them by itself, and conda does not.
SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)


@dataclass(frozen=True)
class Access:
    """What it takes to read a channel other than upstream, in the forms of rattler's files."""

    logins: dict[str, Any] = field(default_factory=dict, repr=False)
    s3_options: dict[str, dict[str, Any]] = field(default_factory=dict)


class Network:
    def __init__(self, access: Access | None = None) -> None:
        self._access = access or Access()
        self._config_files = _rattler_files()
        pixi = _load(self._config_files)
        conda = read_conda_config(UPSTREAM_CHANNEL)
        self.mirrors = _mirrors(pixi, conda)  # The preferred one first.
        self._proxies = _proxies(pixi, conda, self.mirrors[0])
        words = [setting.value.lower() for setting in conda.ssl_verify]
        self.verifies = not pixi.tls_no_verify and not set(words) & set(DO_NOT_VERIFY)
        paths = [s for s in conda.ssl_verify if s.value.lower() not in VERIFY + DO_NOT_VERIFY]
        self.certificates = _trusted_bundle(paths)

    @property
    def channel(self) -> str:
        """The upstream channel's URL, which is safe to show."""
        return self.mirrors[0].url

    def variables(self) -> dict[str, str]:
        """What to add to the environment of a program that downloads."""
        variables = {
            spelling: value
            for name, value in self._proxies.items()
            for spelling in (f"{name}_proxy", f"{name.upper()}_PROXY")
        }
        if self.certificates:
            variables |= dict.fromkeys(VARIABLES, str(self.certificates))
        if self._authentication_file:
            variables["RATTLER_AUTH_FILE"] = self._authentication_file
        return variables

    def proxy_for(self, url: str) -> str | None:
        parts = urlsplit(url)
        if urllib.request.proxy_bypass_environment(parts.netloc, self._proxies):  # type: ignore[attr-defined]
            return None
        return self._proxies.get(parts.scheme) or self._proxies.get("all")

    def rattler_config(self) -> rattler.Config:
        """The user's config.toml files, with what only conda was told. It holds no password."""
        config = _load(self._config_files)
        config.unset("proxy-config")
        urls = [f"{mirror.url}/" for mirror in self.mirrors if mirror.scheme != "file"]
        if urls and urls != [f"{PUBLIC_URL}/"]:
            # The first mirror's URL is asked for, so that its index is not cached under the public
            # one's name. The user's entry for that is replaced too, since it may hold a password.
            for asked in {f"{PUBLIC_URL}/", urls[0]}:
                config.set(f"mirrors.{json.dumps(asked)}", json.dumps(urls))
        if not self.verifies:
            config.set("tls-no-verify", "true")
        for bucket, options in self._access.s3_options.items():
            config.set(f"s3-options.{json.dumps(bucket)}", json.dumps(options))
        return config

    def client_config(self) -> rattler.Config:
        """The same for py-rattler in this process, with what the others take from variables."""
        config = self.rattler_config()
        for scheme in ("http", "https"):
            if proxy := self._proxies.get(scheme) or self._proxies.get("all"):
                config.set(f"proxy-config.{scheme}", json.dumps(proxy))
        if hosts := self._proxies.get("no"):
            config.set("proxy-config.non-proxy-hosts", json.dumps(hosts.split(",")))
        if self._authentication_file:
            config.set("authentication-override-file", json.dumps(self._authentication_file))
        if self.certificates:  # Its TLS library can be told in no other way.
            os.environ["SSL_CERT_FILE"] = str(self.certificates)
        return config

    @cached_property
    def _authentication_file(self) -> str | None:
        logins = {m.host: m.authentication for m in reversed(self.mirrors) if m.authentication}
        if self._access.logins:
            logins = stored_logins()[1] | logins | self._access.logins
        if not logins:
            own = _load(self._config_files).authentication_override_file
            return str(own) if own else None
        # It has no name on the disk, so it ends with this process however that ends.
        self._logins = tempfile.TemporaryFile("w", encoding="utf-8")  # noqa: SIM115
        json.dump(logins, self._logins)
        self._logins.flush()
        return f"/proc/{os.getpid()}/fd/{self._logins.fileno()}"


def s3_options(bucket: str) -> dict[str, Any]:
    """What the user's config.toml files say of a bucket."""
    return _load(_rattler_files()).s3_options.get(bucket, {})


def stored_logins() -> tuple[Path, dict[str, Any]]:
    """The file in which pixi and rattler-build keep credentials, and its entries by host."""
    configured = _load(_rattler_files()).authentication_override_file
    named = os.environ.get("RATTLER_AUTH_FILE") or configured
    file = Path(named or "~/.rattler/credentials.json").expanduser()
    try:
        logins = json.loads(file.read_bytes().strip() or "{}")
    except FileNotFoundError:
        logins = {}
    except ValueError:
        logins = None
    if not isinstance(logins, dict):
        raise InputError(f"{file} is not a JSON object. Remove it, and run: pixi auth login")
    return file, logins


def _rattler_files() -> list[Path]:
    """A later file overrides an earlier one."""
    tools = ("rattler-build", "pixi")
    paths = [path for tool in tools for path, _ in rattler.Config.config_search_paths(tool)]
    if workspace := os.environ.get("PIXI_PROJECT_ROOT"):
        paths.append(Path(workspace, ".pixi", "config.toml"))
    return [path for path in dict.fromkeys(paths) if os.path.isfile(path)]


def _load(files: Sequence[Path]) -> rattler.Config:
    try:
        return rattler.Config.load_from_files(list(files))
    except ConfigError as error:
        for file in files[:-1]:
            _load([file])  # Raises if this is the one at fault.
        # The lines after the first quote the file, which may hold a password.
        reason = redact(str(error).partition("\n")[0])
        raise InputError(f"{files[-1]}: {reason}. Correct the file.") from None


def _mirrors(pixi: rattler.Config, conda: CondaConfig) -> list[Mirror]:
    # The key of a pixi mirror is a prefix of URLs, and the longest that matches counts.
    public = f"{PUBLIC_URL}/"
    keys = [key for key in pixi.mirrors if public.startswith(key.rstrip("/") + "/")]
    choices = [
        [
            Mirror.parse(url.rstrip("/") + public[len(key.rstrip("/")) :], "config.toml: mirrors")
            for url in pixi.mirrors[key]
        ]
        for key in sorted(keys, key=len, reverse=True)
    ]
    choices.append([Mirror.parse(s.value, s.place) for s in conda.mirrored_channels])
    for bases in (conda.custom_channels, conda.channel_alias):
        urls = ((f"{one.value.rstrip('/')}/{UPSTREAM_CHANNEL}", one.place) for one in bases)
        choices.append([Mirror.parse(url, place) for url, place in urls])
    choices = [*filter(None, choices), [Mirror.parse(PUBLIC_URL, UPSTREAM_CHANNEL)]]
    # Installers write a list that begins with the public URL. It must not hide a user's choice.
    return next((urls for urls in choices if urls[0].private_url != PUBLIC_URL), choices[0])


def _proxies(pixi: rattler.Config, conda: CondaConfig, upstream: Mirror) -> dict[str, str]:
    """By the first word of each variable's name: http, https, all and no."""
    from_pixi = {"http": pixi.proxy_http, "https": pixi.proxy_https}
    from_conda = {name: setting.value for name, setting in conda.proxy_servers.items()}
    if for_upstream := from_conda.get(f"{upstream.scheme}://{upstream.host}"):
        from_conda[upstream.scheme] = for_upstream
    proxies = {}
    for name in ("http", "https", "all"):
        configured = None if _variable("all") else from_pixi.get(name) or from_conda.get(name)
        if url := _variable(name) or configured:
            proxies[name] = url if "://" in url else f"http://{url}"
    if hosts := _variable("no") or ",".join(pixi.proxy_non_proxy_hosts):
        proxies["no"] = hosts
    return proxies


def _variable(name: str) -> str | None:
    return os.environ.get(f"{name}_proxy") or os.environ.get(f"{name.upper()}_PROXY")


def _trusted_bundle(configured: Sequence[Setting]) -> Path | None:
    """All that the variables and `configured` name; else the system's bundle, if it has one."""
    settings = [Setting(os.environ[name], name) for name in VARIABLES if os.environ.get(name)]
    named = {Path(s.value).expanduser().resolve(): s.place for s in [*settings, *configured]}
    if not named:
        return next((Path(path) for path in SYSTEM_BUNDLES if os.path.isfile(path)), None)
    data = b"\n".join(_certificates(path, place) for path, place in named.items())
    if len(named) == 1 and (only := next(iter(named))).is_file():
        return only
    bundle = tools_folder() / f"certificates-{hashlib.sha256(data).hexdigest()[:16]}.pem"
    if not bundle.exists():
        with replacing(bundle) as file:
            file.write(data)
    return bundle


def _certificates(path: Path, place: str) -> bytes:
    try:
        files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
        contents = [file.read_bytes() for file in files]
    except OSError as error:
        raise InputError(
            f"{place}: {path} cannot be read: {error.strerror}. Correct the path, or unset it."
        ) from error
    # Only the certificates are taken, since such a file may also hold a private key.
    found = [block for content in contents for block in CERTIFICATE.findall(content)]
    if not found:
        raise InputError(
            f"{place}: {path} holds no certificate in PEM form. Convert it with "
            '"openssl x509 -inform der", or name another file.'
        )
    return b"\n".join(found) + b"\n"
