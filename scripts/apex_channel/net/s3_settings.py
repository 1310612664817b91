"""Where a bucket is and who may use it, agreed between botocore and py-rattler."""

import os
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import botocore.session
from botocore.exceptions import BotoCoreError, ClientError

from apex_channel.net.credentials import S3_KEYS, conceal, quoted, stored, variable
from apex_channel.net.network import Access, s3_options
from apex_channel.util.errors import InputError

DEFAULT_REGION = "us-east-1"
FIELDS = ("access_key_id", "secret_access_key", "session_token")


@dataclass(frozen=True)
class Settings:
    bucket: str
    endpoint: str
    region: str
    is_path_style: bool
    is_aws: bool
    session: Any = field(repr=False)
    source: str  # Of the keys.
    keys: Any = field(repr=False)  # botocore's, which may renew themselves; None if anonymous.

    @staticmethod
    def find(bucket: str) -> "Settings":
        """rattler-build's variables come first, then pixi's files, then those of AWS's tools."""
        session = botocore.session.Session()
        options = s3_options(bucket)
        try:
            profile = session.get_scoped_config()
            source, keys = _keys(bucket, session)
        except (BotoCoreError, ClientError) as error:
            raise InputError(f"{quoted([error])}. Correct your AWS configuration.") from None
        region = variable("S3_REGION") or options.get("region") or variable("AWS_REGION")
        region = region or variable("AWS_DEFAULT_REGION") or profile.get("region", DEFAULT_REGION)
        endpoint = variable("S3_ENDPOINT_URL") or options.get("endpoint-url")
        endpoint = endpoint or variable("AWS_ENDPOINT_URL_S3") or variable("AWS_ENDPOINT_URL")
        endpoint = endpoint or profile.get("endpoint_url")
        if endpoint and ("@" in endpoint or not endpoint.startswith(("http://", "https://"))):
            raise InputError("write the S3 endpoint like https://host:port, with no password.")
        is_path_style = options.get("force-path-style", bool(endpoint) or "." in bucket)
        if style := variable("S3_ADDRESSING_STYLE"):
            is_path_style = style == "path"
        url = (endpoint or f"https://s3.{region}.amazonaws.com").rstrip("/")
        return Settings(bucket, url, region, is_path_style, not endpoint, session, source, keys)

    @property
    def web_url(self) -> str:
        """Where a public bucket is read."""
        if self.is_path_style:
            return f"{self.endpoint}/{self.bucket}"
        parts = urlsplit(self.endpoint)
        return f"{parts.scheme}://{self.bucket}.{parts.netloc}"

    def current_keys(self) -> dict[str, str]:
        values = self.keys.get_frozen_credentials()[: len(FIELDS)] if self.keys else ()
        for secret in filter(None, values[1:]):
            conceal(secret, self.source)
        return {name: value for name, value in zip(FIELDS, values, strict=False) if value}

    def access(self) -> Access:
        keys = self.current_keys()
        options = {"endpoint-url": self.endpoint, "region": self.region}
        return Access(
            {f"s3://{self.bucket}": {"S3Credentials": keys}} if keys else {},
            {self.bucket: {**options, "force-path-style": self.is_path_style}},
        )


def _keys(bucket: str, session: Any) -> tuple[str, Any]:
    for prefix in ("S3", "AWS"):
        key, secret, token = (variable(f"{prefix}_{name}") for name in S3_KEYS)
        source = f"{prefix}_{S3_KEYS[0]} and {prefix}_{S3_KEYS[1]}"
        if key and secret:
            session.set_credentials(key, secret, token or None)
            return source, session.get_credentials()
        if key or secret:
            raise InputError(f"only one of {source} is set. Set both, or neither.")
    if found := stored(f"s3://{bucket}", f"s3://{bucket}/"):
        source, entry = found
        match entry:
            case {"S3Credentials": {"access_key_id": str(), "secret_access_key": str()} as keys}:
                session.set_credentials(*map(keys.get, FIELDS))
                return source, session.get_credentials()
        raise InputError(f"{source} holds no S3 keys. Run: pixi auth login s3://{bucket}")
    # Anywhere but on EC2, asking for the instance's role waits for a host that is not there.
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        session.get_component("credential_provider").remove("iam-role")
    return "your AWS profile", session.get_credentials()
