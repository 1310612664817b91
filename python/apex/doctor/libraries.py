"""Looks at the CUDA libraries that an environment holds, and at those that get in their way."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from apex._installation.environment import Environment, is_within, listing, read_json
from apex._installation.machine import entries, is_same

# Those that PyTorch loads. A toolkit has many more, which do no harm wherever they stand.
USED = "cudart|cublas(Lt)?|cudnn(_\\w+)?|cufft|curand|cusparse(Lt)?|nccl|nvJitLink|nvrtc"
ANY = f"{USED}|cuda|cufftw|cufile\\w*|cupti|cusolver\\w*|npp\\w*|nvblas|nvjpeg|nvrtc-\\w+|nvvm"


def own_libraries(env: Environment, names: str) -> list[Path]:
    folders = []
    if env.torch:
        folders += [env.torch.path / "lib", *listing(env.torch.entry, "nvidia/*/lib")]
    if env.conda:
        folders += [env.conda / "lib", env.conda / "lib64", *listing(env.conda, "targets/*/lib")]
    unique = dict.fromkeys(Path(os.path.realpath(folder)) for folder in folders)
    files = (file for folder in unique for file in listing(folder, "lib[cn]*.so*"))
    return [file for file in files if re.fullmatch(rf"lib({names})\.so[.0-9]*", file.name)]


def dangling_links(env: Environment) -> list[Path]:
    return [file for file in own_libraries(env, ANY) if not os.path.exists(file)]


def stand_in(link: Path) -> str | None:
    """Return the library beside a link that it can lead to instead: libcudart.so.12, say."""
    found = (file.name for file in listing(link.parent, f"{link.name}.*") if os.path.exists(file))
    return min(found, key=len, default=None)


def conda_owners(env: Environment, files: list[Path]) -> dict[Path, str]:
    """Return the name of the package that has installed each file, where there is one."""
    owners = {}
    if env.conda and files:
        for record in map(read_json, listing(env.conda, "conda-meta/*.json")):
            paths = set(record.get("files") or ())
            for file in files:
                if os.path.relpath(file, os.path.realpath(env.conda)) in paths:
                    owners[file] = record["name"]
    return owners


def overridden(env: Environment, loaded: list[str]) -> dict[Path, Path]:
    """Map each library that LD_LIBRARY_PATH puts first to the environment's own.

    PyTorch's RPATH outranks that variable for some libraries, so `loaded` has the last word.
    """
    found = {}
    numbered = [file for file in own_libraries(env, USED) if file.suffix != ".so"]
    # Another environment's PyTorch gets in the way just as a system's CUDA does.
    torch = listing(env.torch.path, "lib/libtorch_cpu.so") if env.torch else []
    for own in numbered + torch:
        if not os.path.exists(own) or os.path.realpath(own) in loaded:
            continue
        places = (Path(entry, own.name) for entry in entries("LD_LIBRARY_PATH"))
        first = next(filter(os.path.exists, places), None)
        if first and not is_within(first, env.prefix) and not _is_alike(first, own):
            found[first] = own
    return found


def system_folders(env: Environment) -> list[str]:
    """Return the folders of LD_LIBRARY_PATH that hold a CUDA other than the environment's."""
    outside = (entry for entry in entries("LD_LIBRARY_PATH") if not is_within(entry, env.prefix))
    return [entry for entry in outside if listing(Path(entry), "libcudart.so*")]


def _is_alike(one: Path, other: Path) -> bool:
    """A library's first pages hold the hash of its contents."""
    with suppress(OSError), one.open("rb") as first, other.open("rb") as second:
        is_as_long = one.stat().st_size == other.stat().st_size
        return is_same(one, other) or (is_as_long and first.read(1 << 16) == second.read(1 << 16))
    return False
