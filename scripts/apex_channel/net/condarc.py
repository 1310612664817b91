"""Maps the channel's name in a conda configuration file.

The parser only says where to edit. The edit itself is made on the text, so every other byte
of the file stays as its owner wrote it.
"""

import json
import os
import re
import stat
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import Node

from apex_channel.util.errors import InputError
from apex_channel.util.files import WORLD_READABLE, replacing
from apex_channel.util.layout import CHANNEL_NAME
from apex_channel.util.yaml_file import YamlFile, is_null, legible

SECTION = "custom_channels"
NAMES_THAT_WORK = "conda and mamba both read only files named .condarc, condarc, *.yml or *.yaml"


def is_read_by_clients(path: Path) -> bool:
    """conda and mamba pass over a file of any other name without a word, even in $CONDARC."""
    return path.name in (".condarc", "condarc") or path.suffix in (".yml", ".yaml")


def default_condarc() -> Path:
    path = Path(os.environ.get("CONDARC") or "~/.condarc").expanduser()
    if not is_read_by_clients(path):
        raise InputError(
            f"CONDARC names {path}, but {NAMES_THAT_WORK}. Point CONDARC at such a file, or "
            "unset it."
        )
    return path


def channel_url(location: str) -> str:
    """The URL of a channel that is given as a folder or as a URL."""
    if "://" not in location:
        url = Path(os.path.abspath(os.path.expanduser(location))).as_uri()
    elif re.fullmatch(r"(https?://[\w.:\[\]-]+|file://)(/(?!t/)[\w.~%+-]+)+/*", location, re.ASCII):
        url = location.rstrip("/")
    else:
        # The location is not repeated, since it may hold a password or a token.
        raise InputError(
            "the channel must be a folder, or a plain http, https or file URL with no password, "
            "token or query. Keep credentials in your conda client's own store."
        )
    if not urlsplit(url).path.endswith(f"/{CHANNEL_NAME}"):
        raise InputError(
            f"conda finds a mapped channel by appending its name, so {unquote(url)} must end in "
            f'"/{CHANNEL_NAME}". Rename the folder, or make a link of that name to it.'
        )
    return url


def map_channel(condarc: Path, url: str) -> bool:
    """Points the name at `url`, and returns whether the file had to change."""
    target = Path(os.path.realpath(condarc))  # A link into a dotfiles folder stays a link.
    file = YamlFile.read(condarc) if target.exists() else YamlFile(condarc)
    base = url.removesuffix(f"/{CHANNEL_NAME}")
    text = _edit(file, json.dumps(base))

    by_hand = f'Add "{CHANNEL_NAME}: {base}" under "{SECTION}:" yourself.'
    try:
        before, after = _load(file.text), _load(text)
    except (YAMLError, ValueError):
        before = after = {}
    if after != {**before, SECTION: {**(before.get(SECTION) or {}), CHANNEL_NAME: base}}:
        raise InputError(f"{condarc} cannot be edited without changing other settings. {by_hand}")
    if after == before:
        return False
    try:
        mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else WORLD_READABLE
        with replacing(target, mode) as writer:
            writer.write(file.encode(text))
    except OSError as error:
        raise InputError(f"{condarc} cannot be written: {error.strerror}. {by_hand}") from error
    return True


def _load(text: str) -> dict[str, Any]:
    return YAML(typ="safe", pure=True).load(legible(text)) or {}


def _edit(file: YamlFile, value: str) -> str:
    text = file.text
    newline = next(iter(re.findall(r"\r\n|\r|\n", text)), "\n")
    entry = f"{CHANNEL_NAME}: {value}"
    root = file.parse()
    sections = file.entries(root)
    if SECTION not in sections:
        if root is not None and _is_flow(root):
            return _prepend_in_flow(text, root, f"{SECTION}: {{{entry}}}")
        indent = " " * root.start_mark.column if root is not None and sections else ""
        end = len(text) if root is None else root.end_mark.index
        gap = newline if text[:end].strip(" ")[-1:] not in "\r\n" else ""
        block = f"{gap}{indent}{SECTION}:{newline}{indent}  {entry}{newline}"
        return text[:end] + block + text[end:]

    key, section = sections[SECTION]
    channels = file.entries(section)
    if CHANNEL_NAME in channels:
        return _replace_value(text, *channels[CHANNEL_NAME], value)
    if is_null(section):
        return _replace_value(text, key, section, f"{{{entry}}}")
    if _is_flow(section):
        return _prepend_in_flow(text, section, entry)
    first = section.value[0][0].start_mark
    return f"{text[: first.index]}{entry}{newline}{' ' * first.column}{text[first.index :]}"


def _is_flow(node: Node) -> bool:
    return bool(getattr(node, "flow_style", False))


def _prepend_in_flow(text: str, mapping: Node, entry: str) -> str:
    inside = text.index("{", mapping.start_mark.index) + 1
    return text[:inside] + entry + (", " if mapping.value else "") + text[inside:]


def _replace_value(text: str, key: Node, old: Node, new: str) -> str:
    if is_null(old) and not old.value:  # Nothing is written, so its marks point past the line.
        after_colon = text.find(":", key.end_mark.index) + 1
        return f"{text[:after_colon]} {new}{text[after_colon:]}"
    return text[: old.start_mark.index] + new + text[old.end_mark.index :]
