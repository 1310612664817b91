"""Turns the files in variants/ into variants: one toolkit beside one PyTorch minor."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from packaging.version import Version
from ruamel.yaml.nodes import Node, ScalarNode, SequenceNode

from apex_channel.channel.variant import CUDA, PLATFORM, ROCM, Variant, named_version
from apex_channel.util.errors import InputError, did_you_mean
from apex_channel.util.files import display
from apex_channel.util.layout import Project
from apex_channel.util.platforms import ARM, MACHINES
from apex_channel.util.yaml_file import UNREADABLE, YamlFile, is_null

# The form that a key's values must have, and an example of it.
FORMS = {
    "toolkit": (r"[a-z][a-z0-9]*", "cuda129"),
    "pytorch": (r"[1-9][0-9]*\.(0|[1-9][0-9]*)", "2.10"),
    "cuda_compiler_version": (r"[0-9]+\.[0-9]+", "12.9"),
    "rocm_version": (r"[0-9]+\.[0-9]+", "6.3"),
    PLATFORM: ("|".join(MACHINES), ARM),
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


# The first and the last PyTorch that supports each major version of CUDA.
FIRST_PYTORCH = {12: "2.1", 13: "2.9"}
LAST_PYTORCH = {10: "1.12", 11: "2.7"}
# The first nvcc that knows an architecture, and the oldest architecture of each major version.
FIRST_NVCC = {89: (11, 8), 90: (11, 8), 100: (12, 8), 103: (12, 9), 110: (13, 0), 120: (12, 8)}
OLDEST_ARCHITECTURE = {12: 50, 13: 75}

# A key, which of its values is at fault, and the message.
Conflict = tuple[str, int, str]


def load_variants(project: Project) -> list[Variant]:
    known_keys = {*FORMS, *COMPILER_KEYS, *_keys_used_by_recipes(project)}
    variants: list[Variant] = []
    origins: dict[str, Path] = {}
    for path in sorted(project.variants.iterdir()):
        if path.suffix.lower() not in (".yaml", ".yml") or path.name.startswith("."):
            continue
        for variant in read_variant_file(path, known_keys):
            if (origin := origins.setdefault(variant.toolkit_id, path)) != path:
                raise InputError(
                    f'{display(path)}: the toolkit "{variant.toolkit_id}" is already described by '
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
    for name, index, message in _conflicts(lists):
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


def _conflicts(lists: Mapping[str, list[str]]) -> Iterator[Conflict]:
    """Combinations of keys that no channel could ever serve."""
    toolkit = lists["toolkit"][0]
    own_key, named = named_version(toolkit) or (None, ())
    for key in (CUDA, ROCM):
        if key in lists and key != own_key and (named or toolkit == "cpu"):
            remedy = "Remove the line, or rename the toolkit."
            yield key, 0, f'the toolkit "{toolkit}" cannot have "{key}". {remedy}'
    if CUDA in lists and ROCM in lists:
        yield ROCM, 0, "a toolkit is CUDA or ROCm, not both. Put each in a file of its own."
    if ROCM in lists and lists.get(PLATFORM) == [ARM]:
        yield PLATFORM, 0, "PyTorch has no ROCm build for Arm. Remove the line."
    if own_key:
        yield from _version_conflicts(lists, own_key, named)
        if own_key == CUDA:
            yield from _pytorch_conflicts(lists["pytorch"], named[0])
    if CUDA in lists and "cuda_architectures" in lists:
        yield from _architecture_conflicts(lists["cuda_architectures"][0], lists[CUDA][0])


def _version_conflicts(
    lists: Mapping[str, list[str]], key: str, named: tuple[int, ...]
) -> Iterator[Conflict]:
    toolkit, wanted = lists["toolkit"][0], "{}.{}".format(*named, 0)
    if key not in lists:
        yield "toolkit", 0, f'the toolkit "{toolkit}" needs a line like: {key}: ["{wanted}"]'
        return
    given = Version(lists[key][0]).release
    # conda-forge has no nvcc before 12, so that one stands in for the older ones.
    stands_in = key == CUDA and named[0] < 12 and given[0] == 12
    if given[: len(named)] != named and not stands_in:
        remedy = f"Write {wanted}, or rename the toolkit."
        yield key, 0, f'{lists[key][0]} contradicts the toolkit "{toolkit}". {remedy}'


def _pytorch_conflicts(minors: list[str], cuda: int) -> Iterator[Conflict]:
    for index, minor in enumerate(minors):
        if Version(minor) < Version(FIRST_PYTORCH.get(cuda, minor)):
            limit = f"starts with {FIRST_PYTORCH[cuda]}"
        elif Version(minor) > Version(LAST_PYTORCH.get(cuda, minor)):
            limit = f"ends with {LAST_PYTORCH[cuda]}"
        else:
            continue
        cause = f"there is no PyTorch {minor} for CUDA {cuda}: its support {limit}."
        yield "pytorch", index, f"{cause} Remove {minor}, or list it for another toolkit."


def _architecture_conflicts(architectures: str, nvcc: str) -> Iterator[Conflict]:
    version = Version(nvcc).release
    for number in map(int, re.findall(r"\b[0-9]{2,3}(?![0-9])", architectures)):
        is_dropped = number < OLDEST_ARCHITECTURE.get(version[0], 0)
        if is_dropped or version < FIRST_NVCC.get(number, version):
            remedy = f"Remove it, or use {'an older' if is_dropped else 'a newer'} toolkit."
            yield "cuda_architectures", 0, f"nvcc {nvcc} cannot compile for {number}. {remedy}"
