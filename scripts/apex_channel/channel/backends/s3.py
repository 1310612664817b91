"""A channel in an S3 bucket. Every write is conditional, so publishers need no lock."""

import base64
import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import urllib3
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from apex_channel.channel.backends.retries import (
    CONNECT_SECONDS,
    SILENCE_SECONDS,
    PassingFault,
    is_passing,
    retrying,
)
from apex_channel.channel.backends.s3_settings import Settings
from apex_channel.channel.backends.storage import (
    BINARY,
    Document,
    Stale,
    content_type,
    until_current,
)
from apex_channel.channel.packages import Package, overwrite_error
from apex_channel.channel.targets import Target
from apex_channel.net.credentials import quoted, variable
from apex_channel.net.network import Network
from apex_channel.util.errors import CredentialError, PublishError
from apex_channel.util.files import scratch_folder, sha256

PROBE = ".conditional-writes"
MAX_BYTES = 5 << 30  # Of one request.
BAD_KEYS = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidTokenId")
BROKEN_CONNECTION = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)
T = TypeVar("T")


class _Missing(PublishError):
    """It reaches the user only from a request that names no file that could be missing."""


class Bucket:
    adopts_strays = False
    # A bucket has no folders: it answers a URL that ends in a slash with the object of that name.
    page_names: tuple[str, ...] = ("index.html", "")

    def __init__(self, target: Target) -> None:
        self.name = target.name
        self._bucket, _, path = target.url.removeprefix("s3://").partition("/")
        self._prefix = f"{path}/" if path else ""
        self._settings = Settings.find(self._bucket)
        self._client = _connect(self._settings)

    def urls(self) -> list[str]:
        return [f"{self._settings.web_url}/{self._prefix}".rstrip("/"), self.name]

    def check(self) -> None:
        if self._settings.keys is None:
            raise self._refusal("none were found")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A server that ignores conditions does so silently, so one is tried that must fail."""
        try:
            for _ in range(2):
                self.replace(Document(PROBE, None), b"")
        except Stale:
            pass
        else:
            raise PublishError(
                f"the server of {self.name} ignores conditional writes, so publishers could "
                "overwrite each other. Update it, or publish to a folder and copy that."
            )
        yield

    def read(self, name: str) -> Document:
        def get() -> Document:
            reply = self._client.get_object(**self._key(name))
            if "ETag" not in reply:
                raise PublishError(
                    f"{self._settings.endpoint} is no S3 server. Check the endpoint."
                )
            return Document(name, reply["Body"].read(), reply["ETag"])

        try:
            return self._call(get)
        except _Missing:
            return Document(name, None)

    def replace(self, old: Document, data: bytes) -> Document:
        options = {"IfNoneMatch": "*"} if old.data is None else {"IfMatch": old.version}
        options["ContentType"] = content_type(old.name)
        options["CacheControl"] = "no-cache"
        md5 = hashlib.md5(data, usedforsecurity=False).hexdigest()
        try:
            reply = self._call(lambda: self._put(old.name, data, md5, **options))
        except _Missing:
            if old.data is None:
                raise
            raise Stale from None
        return Document(old.name, data, reply["ETag"])

    def remove(self, name: str) -> None:
        with suppress(_Missing):
            self._call(lambda: self._client.delete_object(**self._key(name)))

    def files(self, subdir: str) -> set[str]:
        def keys() -> set[str]:
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=f"{self._prefix}{subdir}/", Delimiter="/"
            )
            return {one["Key"] for page in pages for one in page.get("Contents", ())}

        return {key.removeprefix(self._prefix) for key in self._call(keys)}

    def digest(self, file: str) -> str | None:
        try:
            metadata = self._call(lambda: self._client.head_object(**self._key(file)))["Metadata"]
        except _Missing:
            return None
        if sha := {key.lower(): value for key, value in metadata.items()}.get("sha256"):
            return sha
        with scratch_folder() as scratch:  # Another tool has put it there.
            return sha256(scratch / "package") if self.fetch(file, scratch / "package") else None

    def fetch(self, file: str, path: Path) -> bool:
        def get() -> None:
            body = self._client.get_object(**self._key(file))["Body"]
            with path.open("wb") as writer:
                shutil.copyfileobj(body, writer)

        try:
            self._call(get)
        except _Missing:
            return False
        return True

    def add(self, package: Package) -> None:
        if package.record["size"] > MAX_BYTES:
            raise PublishError(f"{package.file} is over S3's limit of 5 GiB. Split the package.")
        options = {"IfNoneMatch": "*", "Metadata": {"sha256": package.sha256}}

        def put() -> None:
            with package.path.open("rb") as body:
                self._put(package.file, body, package.record["md5"], ContentType=BINARY, **options)

        def put_or_compare() -> None:
            try:
                self._call(put)
            except Stale:  # Another publisher came first, or an attempt whose reply was lost.
                if (held := self.digest(package.file)) is None:
                    raise
                if held != package.sha256:
                    raise overwrite_error(package.file, self.name) from None

        until_current(put_or_compare, self)

    def _put(self, name: str, body: bytes | BinaryIO, md5: str, **options: Any) -> Any:
        checksum = base64.b64encode(bytes.fromhex(md5)).decode()
        return self._client.put_object(**self._key(name), Body=body, ContentMD5=checksum, **options)

    def _key(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def _call(self, request: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                self._settings.current_keys()  # Renewed keys must be concealed too.
                return request()
            except exceptions.ClientError as error:
                raise self._translate(error.response) from None
            except (exceptions.BotoCoreError, *BROKEN_CONNECTION) as error:
                reason = quoted([error])
                if isinstance(error, BROKEN_CONNECTION) and "CERTIFICATE_VERIFY" not in str(error):
                    raise PassingFault(reason) from None
                raise PublishError(
                    f"cannot use {self.name}: {reason}. Check its settings."
                ) from None

        return retrying(self.name, attempt)

    def _translate(self, reply: Any) -> Exception:
        status, code = reply["ResponseMetadata"]["HTTPStatusCode"], reply["Error"].get("Code")
        reason = quoted([status, code != str(status) and code, reply["Error"].get("Message")])
        if code == "NoSuchBucket":
            return PublishError(
                f"{self._settings.endpoint} has no bucket {self._bucket}. Create it, or correct "
                "its name or S3_ENDPOINT_URL."
            )
        if status == 404:
            return _Missing(f"{self._settings.endpoint} answered: {reason}\nCheck the endpoint.")
        if status == 412 or code == "ConditionalRequestConflict":
            self._client.close()  # MinIO hangs up now, which would fail the next request.
            return Stale()
        if status in (401, 403) or code in BAD_KEYS:
            return self._refusal(reason)
        if is_passing(status) or code in ("RequestTimeout", "IncompleteBody", "BadDigest"):
            return PassingFault(reason, reply["ResponseMetadata"]["HTTPHeaders"].get("retry-after"))
        return PublishError(
            f"{self.name} answered: {reason}\nCheck the bucket's region and free space, and that "
            "its server supports conditional writes."
        )

    def _refusal(self, reason: str) -> CredentialError:
        if self._settings.keys is None:
            return CredentialError(
                f"{self.name} needs credentials: {reason}. Set AWS_ACCESS_KEY_ID and "
                f"AWS_SECRET_ACCESS_KEY, or run: pixi auth login s3://{self._bucket}"
            )
        return CredentialError(
            f"{self.name} refused the credential from {self._settings.source}: {reason}\n"
            "Check that it is current, and may list, read and write the bucket. Without "
            "s3:ListBucket, S3 answers 403 for a file that it lacks."
        )


def _connect(settings: Settings) -> Any:
    network = Network()
    proxy = network.proxy_for(settings.web_url)
    config = Config(
        signature_version="s3v4" if settings.keys else UNSIGNED,
        s3={"addressing_style": "path" if settings.is_path_style else "virtual"},
        retries={"total_max_attempts": 1},  # Its own would miss a download that breaks off.
        connect_timeout=CONNECT_SECONDS,
        read_timeout=SILENCE_SECONDS,
        proxies={"http": proxy, "https": proxy} if proxy else {},
        # Many servers lack the newer checksums, and all have Content-MD5.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    bundle = variable("AWS_CA_BUNDLE") or str(network.certificates or "") or True
    return settings.session.create_client(
        "s3",
        region_name=settings.region,
        # Left to itself on AWS, botocore finds a bucket that is in another region.
        endpoint_url=None if settings.is_aws else settings.endpoint,
        verify=network.verifies and bundle,
        config=config,
    )
