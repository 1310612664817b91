"""Reads a YAML file as editors save it, keeping the position of every value."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError

from apex_channel.util.errors import InputError
from apex_channel.util.files import display

MAX_BYTES = 256 * 1024
MAX_EXPANDED_VALUES = 10_000
UNREADABLE = "\N{REPLACEMENT CHARACTER}"

Entries = dict[str, tuple[Node, Node]]


@dataclass(frozen=True)
class YamlFile:
    path: Path
    text: str = ""
    encoding: str = "utf-8"

    @staticmethod
    def read(path: Path) -> "YamlFile":
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"{display(path)}: cannot be read: {error.strerror}.") from error
        if len(data) > MAX_BYTES:
            raise InputError(
                f"{display(path)}: larger than the limit of {MAX_BYTES // 1024} KiB. "
                "Check that this is the right file."
            )
        encoding = json.detect_encoding(data)  # YAML's rules are JSON's.
        try:
            return YamlFile(path, data.decode(encoding, "surrogateescape"), encoding)
        except UnicodeDecodeError:
            raise InputError(f"{display(path)}: not a text file. Save it as UTF-8.") from None

    def encode(self, text: str) -> bytes:
        """`text` in the encoding that this file was saved in."""
        return text.encode(self.encoding, "surrogateescape")

    def error(self, place: Node | int, message: str) -> InputError:
        """An error at a node, or at a line counted from 0."""
        line = place if isinstance(place, int) else place.start_mark.line
        return InputError(f"{display(self.path)}:{line + 1}: {message}")

    def parse(self) -> Node | None:
        """The syntax tree. Its scalars are text, so 2.10 is not 2.1; aliases stay unexpanded."""
        try:
            return YAML(typ="safe", pure=True).compose(legible(self.text))
        except MarkedYAMLError as error:
            mark = error.problem_mark
            if self.text[mark.index : mark.index + 1] == "\t":
                raise self.error(mark.line, "YAML allows no tab here. Use spaces.") from error
            if (pasted := self.text.find("\N{NO-BREAK SPACE}", 0, mark.index)) >= 0:
                line = self.text.count("\n", 0, pasted)
                raise self.error(line, "holds a no-break space. Type a plain one.") from error
            problem = " ".join(filter(None, [error.context, error.problem]))
            raise self.error(
                mark.line, f"not valid YAML: {problem}. Check the quotes, brackets and indentation."
            ) from error
        except ReaderError as error:
            line = self.text.count("\n", 0, error.position)
            raise self.error(line, "holds a control character. Save it as UTF-8 text.") from error
        except RecursionError as error:
            raise self.error(0, "nested too deeply. Check that this is the right file.") from error

    def check_expansion(self, root: Node | None) -> None:
        """Refuses a tree that its aliases would blow up, without expanding them further."""
        waiting, count = [root] if root else [], 1
        while waiting:
            node = waiting.pop()
            if isinstance(node, ScalarNode):
                continue
            is_mapping = isinstance(node, MappingNode)
            children = [one for pair in node.value for one in pair] if is_mapping else node.value
            count += len(children)
            if count > MAX_EXPANDED_VALUES:
                raise self.error(
                    node,
                    f"holds more than the limit of {MAX_EXPANDED_VALUES:,} values once its "
                    "aliases are expanded. Write the values out as plain lists.",
                )
            waiting += children

    def entries(self, node: Node | None) -> Entries:
        """The key and value nodes of a mapping, by name. Nothing counts as an empty mapping."""
        if node is None or is_null(node):
            return {}
        if not isinstance(node, MappingNode):
            raise self.error(node, 'expected lines of the form "key: value".')
        entries: Entries = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise self.error(key, "a key must be a plain word.")
            if key.value in entries:
                first = entries[key.value][0].start_mark.line + 1
                raise self.error(
                    key, f'"{key.value}" is already set on line {first}. Merge the two.'
                )
            entries[key.value] = key, value
        return entries


def legible(text: str) -> str:
    """The text with a mark for each byte that was no character, as in a comment from Notepad."""
    return re.sub("[\udc80-\udcff]", UNREADABLE, text)


def is_null(node: Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"
