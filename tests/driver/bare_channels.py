"""Folder channels with no catalog, as other tools leave them."""

from apex_channel.channel.backends.folder import Folder
from apex_channel.channel.channels import Staged
from apex_channel.util.files import sha256


def publish(packages, channel):
    """`packages` has the file of each path within the channel."""
    folder, hashes = Folder(channel), {name: sha256(path) for name, path in packages.items()}
    with folder.writing():
        for name in folder.absent(hashes):
            folder.add(Staged(name, packages[name], hashes[name], {}))
        folder.refresh({})


def update_indexes(channel):
    Folder(channel).refresh({})
