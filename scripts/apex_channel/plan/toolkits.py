"""Finds combinations of variant keys that no channel could ever serve."""

import re
from collections.abc import Iterator, Mapping

from packaging.version import Version

from apex_channel.channel.variant import CUDA, ROCM, named_version

# The first and the last PyTorch that supports each major version of CUDA.
FIRST_PYTORCH = {12: "2.1", 13: "2.9"}
LAST_PYTORCH = {10: "1.12", 11: "2.7"}
# The first nvcc that knows an architecture, and the oldest architecture of each major version.
FIRST_NVCC = {89: (11, 8), 90: (11, 8), 100: (12, 8), 103: (12, 9), 110: (13, 0), 120: (12, 8)}
OLDEST_ARCHITECTURE = {12: 50, 13: 75}

# A key, which of its values is at fault, and the message.
Conflict = tuple[str, int, str]


def conflicts(lists: Mapping[str, list[str]]) -> Iterator[Conflict]:
    toolkit = lists["toolkit"][0]
    own_key, named = named_version(toolkit) or (None, ())
    for key in (CUDA, ROCM):
        if key in lists and key != own_key and (named or toolkit == "cpu"):
            remedy = "Remove the line, or rename the toolkit."
            yield key, 0, f'the toolkit "{toolkit}" cannot have "{key}". {remedy}'
    if CUDA in lists and ROCM in lists:
        yield ROCM, 0, "a toolkit is CUDA or ROCm, not both. Put each in a file of its own."
    if own_key:
        yield from _version_conflicts(lists, own_key, named)
        if own_key == CUDA:
            yield from _pytorch_conflicts(lists["pytorch"], named[0])
    if CUDA in lists and "cuda_architectures" in lists:
        yield from _architecture_conflicts(lists["cuda_architectures"][0], lists[CUDA][0])


def _version_conflicts(
    lists: Mapping[str, list[str]], key: str, named: tuple[int, ...]
) -> Iterator[Conflict]:
    toolkit, wanted = lists["toolkit"][0], "{}.{}".format(*named)
    if key not in lists:
        yield "toolkit", 0, f'the toolkit "{toolkit}" needs a line like: {key}: ["{wanted}"]'
        return
    given = Version(lists[key][0]).release
    # conda-forge has no nvcc before 12, so that one stands in for the older ones.
    stands_in = key == CUDA and named[0] < 12 and given[0] == 12
    if given != named and not stands_in:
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
