"""The pages of a package index for each toolkit (PEP 503, with the yanks of PEP 592)."""

from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from urllib.parse import quote

from apex_channel.channel.page import Html, tag
from apex_channel.channel.wheels import Wheel, folder_of, toolkit_of


def page_folders(files: Iterable[str]) -> list[str]:
    """The folders that have a page. An sdist is in no index, so pip never falls back on it."""
    indexes = sorted({folder_of(file) for file in files if toolkit_of(file)})
    return [folder for index in indexes for folder in (f"{index}/apex", index)]


def render(folder: str, wheels: Mapping[str, Wheel]) -> bytes:
    """The page of one of those folders."""
    if folder.count("/") == 1:
        return _page([tag("a", "apex", href="apex/")])
    return links({f: one for f, one in wheels.items() if folder_of(f) == folder_of(folder)}, "../")


def links(wheels: Mapping[str, Wheel], way: str) -> bytes:
    """A project's page. `way` leads from it to the files."""
    anchors = []
    for file, wheel in sorted(wheels.items()):
        name = PurePosixPath(file).name
        # S3 would read an unquoted + as a space.
        attributes = {"href": f"{way}{quote(name)}#sha256={wheel['sha256']}"}
        if wheel["requires_python"]:
            attributes["data-requires-python"] = wheel["requires_python"]
        if wheel["yanked"] is not None:
            attributes["data-yanked"] = wheel["yanked"] or "yanked"
        anchors.append(tag("a", name, **attributes))
    return _page(anchors)


def _page(anchors: Iterable[Html]) -> bytes:
    head = '<meta charset="utf-8"><meta name="pypi:repository-version" content="1.0">'
    lines = ["<!DOCTYPE html>", f"<html><head>{head}<title>apex</title></head><body>"]
    lines += [f"{anchor}<br>" for anchor in anchors]
    return "\n".join([*lines, "</body></html>\n"]).encode(errors="replace")
