"""A channel in an S3 bucket. Every write is conditional, so publishers need no lock."""

import io
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import urllib3
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.utils import calculate_md5

from apex_channel.channel.backends import retries
from apex_channel.channel.backends.static import Document, Stale, StaticChannel, content_type
from apex_channel.channel.channels import Staged
from apex_channel.channel.targets import Target
from apex_channel.net.credentials import quoted, variable
from apex_channel.net.network import Network
from apex_channel.net.s3_settings import Settings
from apex_channel.util.errors import PublishError

PROBE = ".conditional-writes"
MAX_BYTES = 5 << 30  # Of one request.
BAD_KEYS = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidTokenId")
BROKEN_REQUEST = ("RequestTimeout", "IncompleteBody", "BadDigest")
BROKEN_CONNECTION = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)
T = TypeVar("T")


class _Missing(PublishError):
    """It reaches the user only from a request that names no file that could be missing."""


class Bucket(StaticChannel):
    adopts_strays = False
    # A bucket has no folders: it answers a URL that ends in a slash with the object of that name.
    page_names = ("index.html", "")

    def __init__(self, target: Target) -> None:
        self.name = target.name
        self._bucket, _, path = target.url.removeprefix("s3://").partition("/")
        self._prefix = f"{path}/" if path else ""
        self._settings = Settings.find(self._bucket)
        self._client = _connect(self._settings)
        self.urls = [f"{self._settings.web_url}/{self._prefix}".rstrip("/"), self.name]

    def check(self) -> None:
        if self._settings.keys is None:
            raise self._refusal("none were found")
        super().check()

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
        if (version := self._get(name, buffer := io.BytesIO())) == "":
            raise PublishError(f"{self._settings.endpoint} is no S3 server. Check the endpoint.")
        return Document(name, buffer.getvalue(), version) if version else Document(name, None)

    def fetch(self, file: str, path: Path) -> bool:
        with path.open("wb") as writer:
            return self._get(file, writer) is not None

    def replace(self, old: Document, data: bytes) -> Document:
        condition = {"IfNoneMatch": "*"} if old.data is None else {"IfMatch": old.version}
        try:
            version = self._put(old.name, io.BytesIO(data), CacheControl="no-cache", **condition)
        except _Missing:
            if old.data is None:
                raise
            raise Stale from None
        return Document(old.name, data, version)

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
        # A file that another tool has put there lacks it.
        sha = {key.lower(): value for key, value in metadata.items()}.get("sha256")
        return sha or super().digest(file)

    def add(self, staged: Staged) -> None:
        if staged.path.stat().st_size > MAX_BYTES:
            raise PublishError(f"{staged.file} is over S3's limit of 5 GiB. Split the package.")

        def put_or_compare() -> None:
            try:
                with staged.path.open("rb") as body:
                    self._put(
                        staged.file, body, IfNoneMatch="*", Metadata={"sha256": staged.sha256}
                    )
            except Stale:  # Another publisher came first, or an attempt whose reply was lost.
                if self.absent({staged.file: staged.sha256}):
                    raise

        self.until_current(put_or_compare)

    def _get(self, name: str, writer: BinaryIO) -> str | None:
        """Returns its ETag, if there is such a file."""

        def get() -> str:
            reply = self._client.get_object(**self._key(name))
            writer.truncate(writer.seek(0))
            shutil.copyfileobj(reply["Body"], writer)
            return reply.get("ETag", "")

        with suppress(_Missing):
            return self._call(get)
        return None

    def _put(self, name: str, body: BinaryIO, **options: Any) -> str:
        options |= {"ContentType": content_type(name), "ContentMD5": calculate_md5(body)}

        def put() -> str:
            body.seek(0)
            return self._client.put_object(**self._key(name), Body=body, **options)["ETag"]

        return self._call(put)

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
                    raise retries.TransientError(reason) from None
                raise PublishError(
                    f"cannot use {self.name}: {reason}. Check its settings."
                ) from None

        return retries.retrying(self.name, attempt)

    def _translate(self, reply: Any) -> Exception:
        metadata, code = reply["ResponseMetadata"], reply["Error"].get("Code")
        status = metadata["HTTPStatusCode"]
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
        if retries.is_transient(status) or code in BROKEN_REQUEST:
            return retries.TransientError(reason, metadata["HTTPHeaders"].get("retry-after"))
        return PublishError(
            f"{self.name} answered: {reason}\nCheck the bucket's region and free space, and that "
            "its server supports conditional writes."
        )

    def _refusal(self, reason: str) -> PublishError:
        if self._settings.keys is None:
            return PublishError(
                f"{self.name} needs credentials: {reason}. Set AWS_ACCESS_KEY_ID and "
                f"AWS_SECRET_ACCESS_KEY, or run: pixi auth login s3://{self._bucket}"
            )
        return PublishError(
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
        connect_timeout=retries.CONNECT_SECONDS,
        read_timeout=retries.SILENCE_SECONDS,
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
