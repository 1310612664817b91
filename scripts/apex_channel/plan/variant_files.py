"""Turns the files in variants/ into variants: one toolkit beside one PyTorch minor."""

import re
from pathlib import Path

from packaging.version import Version
from ruamel.yaml.nodes import Node, ScalarNode, SequenceNode

from apex_channel.channel.variant import Variant
from apex_channel.plan.toolkits import conflicts
from apex_channel.util.errors import InputError, did_you_mean
from apex_channel.util.files import display
from apex_channel.util.layout import Project
from apex_channel.util.yaml_file import UNREADABLE, YamlFile, is_null

# The form that a key's values must have, and an example of it.
FORMS = {
    "toolkit": (r"[a-z][a-z0-9]*", "cuda129"),
    "pytorch": (r"[1-9][0-9]*\.(0|[1-9][0-9]*)", "2.10"),
    "cuda_compiler_version": (r"[0-9]+\.[0-9]+", "12.9"),
    "rocm_version": (r"[0-9]+\.[0-9]+", "6.3"),
}
REQUIRED_KEYS = ("toolkit", "pytorch")
# What a recipe's compiler() and stdlib() read.
COMPILER_KEYS = {
    f"{tool}{suffix}"
    for tool in ("c_compiler", "cxx_compiler", "cuda_compiler", "fortran_compiler", "c_stdlib")
    for suffix in ("", "_version")
}
# A recipe reads a key in an expression, in a condition, or as a requirement with no version.
KEY_USES = re.compile(r"\$\{\{(.*?)\}\}|\b(?:if|skip):(.*)|^\s*- +([\w-]+) *$", re.MULTILINE)


def load_variants(project: Project) -> list[Variant]:
    known_keys = {*FORMS, *COMPILER_KEYS, *_keys_used_by_recipes(project)}
    variants: list[Variant] = []
    origins: dict[str, Path] = {}
    for path in sorted(project.variants.iterdir()):
        if path.suffix.lower() not in (".yaml", ".yml") or path.name.startswith("."):
            continue
        for variant in read_variant_file(path, known_keys):
            if (origin := origins.setdefault(variant.toolkit, path)) != path:
                raise InputError(
                    f'{display(path)}: the toolkit "{variant.toolkit}" is already described by '
                    f"{display(origin)}. Rename one of them, or merge the files."
                )
            variants.append(variant)
    if not variants:
        raise InputError(f"{display(project.variants)} holds no .yaml file. Add one per toolkit.")
    return variants


def read_variant_file(path: Path, known_keys: set[str]) -> list[Variant]:
    file = YamlFile.read(path)
    lists: dict[str, list[str]] = {}
    document = file.parse()
    file.check_expansion(document)
    entries = file.entries(document)
    for name, (key, value) in entries.items():
        if name not in known_keys:
            remedy = did_you_mean(name, known_keys) or " No recipe uses it, so remove it."
            raise file.error(key, f'unknown key "{name}".{remedy}')
        lists[name] = _read_values(file, key, value)
    for name in REQUIRED_KEYS:
        if name not in lists:
            raise file.error(0, f'"{name}" is missing. Add a line like: {name}: [{FORMS[name][1]}]')
    for name, index, message in conflicts(lists):
        raise file.error(_items(entries[name][1])[index], message)
    shared = {name: values[0] for name, values in lists.items()}
    minors = sorted(lists["pytorch"], key=Version)
    return [Variant({**shared, "pytorch": minor}) for minor in minors]


def _items(value: Node) -> list[Node]:
    return value.value if isinstance(value, SequenceNode) else [value]


def _read_values(file: YamlFile, key: Node, value: Node) -> list[str]:
    name = key.value
    items = _items(value)
    if not items or any(is_null(item) for item in items):
        raise file.error(key, f'"{name}" lacks a value. Give it one, or remove the line.')
    if len(items) > 1 and name != "pytorch":
        raise file.error(key, f'"{name}" takes one value. Put each toolkit in a file of its own.')
    values: list[str] = []
    for item in items:
        if not isinstance(item, ScalarNode):
            raise file.error(key, f'"{name}" takes a plain value, or a list of plain values.')
        text = item.value.strip()
        if UNREADABLE in text:
            raise file.error(item, "holds a byte that is no character. Save the file as UTF-8.")
        if name in FORMS and not re.fullmatch(FORMS[name][0], text):
            raise file.error(
                item, f'"{text}" is no value for "{name}". Write it like {FORMS[name][1]}'
            )
        if text in values:
            raise file.error(item, f'"{text}" is listed twice. Remove one.')
        values.append(text)
    return values


def _keys_used_by_recipes(project: Project) -> set[str]:
    keys: set[str] = set()
    for path in project.recipe_files():
        for use in KEY_USES.findall(path.read_text("utf-8", errors="replace")):
            keys.update(re.findall(r"\b[a-z][a-z0-9_]*\b", " ".join(use).replace("-", "_")))
    return keys
