"""Where a channel lives: a folder, a bucket or a web server."""

from collections.abc import Callable

from apex_channel.channel.backends.folder import Folder
from apex_channel.channel.channels import Channel
from apex_channel.channel.targets import S3, Target


def open_channel(target: Target) -> Channel:
    """Finds its credentials, and sends no request to it. botocore and httpx are slow to import."""
    if target.folder:
        return Folder(target.folder)
    if target.kind == S3:
        from apex_channel.channel.backends.s3 import Bucket

        return Bucket(target)
    from apex_channel.channel.backends.anaconda import Anaconda
    from apex_channel.channel.backends.hosted import Artifactory, Prefix, Quetz, Web

    kinds: dict[str, Callable[[Target], Channel]]
    kinds = {"anaconda": Anaconda, "prefix": Prefix, "quetz": Quetz, "artifactory": Artifactory}
    return kinds.get(target.kind, Web)(target)
