"""Gathers the certificates that the user trusts into one file, which every program can take."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from apex_channel.net.conda_config import Setting
from apex_channel.util.errors import InputError
from apex_channel.util.files import replacing
from apex_channel.util.layout import tools_folder

VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
# Those of Debian, Fedora, SUSE and Arch. rattler finds them by itself, and conda does not.
SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)


def trusted_bundle(configured: Sequence[Setting]) -> Path | None:
    """All that the variables and `configured` name; else the system's bundle, if it has one."""
    settings = [Setting(os.environ[name], name) for name in VARIABLES if os.environ.get(name)]
    named = {Path(s.value).expanduser().resolve(): s.place for s in [*settings, *configured]}
    if not named:
        return next((Path(path) for path in SYSTEM_BUNDLES if os.path.isfile(path)), None)
    data = b"\n".join(_read(path, place) for path, place in named.items())
    if len(named) == 1 and (only := next(iter(named))).is_file():
        return only
    bundle = tools_folder() / f"certificates-{hashlib.sha256(data).hexdigest()[:16]}.pem"
    if not bundle.exists():
        with replacing(bundle) as file:
            file.write(data)
    return bundle


def _read(path: Path, place: str) -> bytes:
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
