"""Writes the package indexes of output/wheels, so that pip can install from that folder."""

from pathlib import Path

from apex_channel.channel import simple
from apex_channel.channel.page import PAGE
from apex_channel.channel.passed_wheels import passed, path_of
from apex_channel.util.files import replacing


def write_index(folder: Path) -> None:
    """Lists the wheels that have passed, and no others."""
    wheels = passed(folder)
    pages = {path_of(name, folder) / PAGE: name for name in simple.page_folders(wheels)}
    for path, name in pages.items():
        with replacing(path) as file:
            file.write(simple.render(name, wheels))
    for path in {*folder.glob(f"*/{PAGE}"), *folder.glob(f"*/apex/{PAGE}")} - pages.keys():
        path.unlink()
