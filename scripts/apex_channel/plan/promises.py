"""What a recipe states under `extra: audit:`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields

from apex_channel.util.errors import InputError, did_you_mean

CUDA_TARGET = re.compile(r"([1-9][0-9]{1,2}[af]?)(-real|-virtual)?")
HIP_TARGET = re.compile(r"gfx[0-9a-f]+(-[0-9]+)?(-generic)?(:[a-z]+[+-])*")
GPU_EXAMPLES = '"80-real;90" for CUDA or "gfx90a;gfx1100" for HIP'


@dataclass(frozen=True)
class Promises:
    """None stands for no promise, and an empty collection for the promise of nothing."""

    gpu_code: frozenset[str] | None  # sm_90, compute_90 (PTX), gfx90a
    exports: tuple[str, ...] | None
    provided_by_host: tuple[str, ...]
    imports: tuple[str, ...] | None
    requires: tuple[str, ...] | None


def read_promises(stated: Mapping[str, object]) -> Promises:
    keys = [field.name for field in fields(Promises)]
    listed = ", ".join(keys)
    if not isinstance(stated, Mapping):
        raise InputError(f"extra.audit is {stated!r}. Write a mapping with any of {listed}.")
    for key in stated:
        if key not in keys:
            remedy = did_you_mean(str(key), keys) or f" The keys are {listed}."
            raise InputError(f'extra.audit: unknown key "{key}".{remedy}')
    return Promises(
        gpu_code=_gpu_code(stated.get("gpu_code")),
        exports=_names(stated, "exports", "mylib_*"),
        provided_by_host=_names(stated, "provided_by_host", "libcuda.so.1") or (),
        imports=_names(stated, "imports", "Py*"),
        requires=_names(stated, "requires", "__glibc"),
    )


def hip_target(text: str) -> str:
    """A processor and its features, in one order however they were written."""
    processor, *features = text.split(":")
    return ":".join([processor, *sorted(features)])


def _gpu_code(value: object) -> frozenset[str] | None:
    if value is None:
        return None
    # YAML reads a lone `90` as a number.
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise InputError(f"extra.audit.gpu_code is {value!r}. Write one string: {GPU_EXAMPLES}.")
    code = set()
    for target in filter(None, map(str.strip, str(value).split(";"))):
        if cuda := CUDA_TARGET.fullmatch(target):
            if cuda[2] != "-virtual":
                code.add(f"sm_{cuda[1]}")
            if cuda[2] != "-real":
                code.add(f"compute_{cuda[1]}")
        elif HIP_TARGET.fullmatch(target):
            code.add(hip_target(target))
        else:
            raise InputError(
                f'extra.audit.gpu_code: "{target}" is not a GPU architecture. '
                f"Name each one as CMake does: {GPU_EXAMPLES}."
            )
    return frozenset(code)


def _names(stated: Mapping[str, object], key: str, example: str) -> tuple[str, ...] | None:
    value = stated.get(key)
    if value is None:
        return None
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise InputError(
            f'extra.audit.{key} is {value!r}. Write a list of strings, such as ["{example}"].'
        )
    return tuple(value)
