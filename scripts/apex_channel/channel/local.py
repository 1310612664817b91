"""Writes packages into a plain channel folder, such as a build's private one."""

from collections.abc import Mapping
from pathlib import Path

from apex_channel.channel.backends.folder import Folder
from apex_channel.channel.channels import absent
from apex_channel.channel.indexing import update_indexes
from apex_channel.util.files import copy_atomically, sha256

# Each package's path within the channel, and the file that holds it. Dependencies come first.
Packages = Mapping[str, Path]


def publish(packages: Packages, channel: Path) -> None:
    """Adds the packages and then indexes them. Running it again completes an interrupted call."""
    folder = Folder(channel)
    with folder.writing():
        for name in absent({name: sha256(path) for name, path in packages.items()}, folder):
            copy_atomically(packages[name], channel / name)
        update_indexes(channel)
