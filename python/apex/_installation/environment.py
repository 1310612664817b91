"""What a Python environment holds, read from its files."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from apex import _build
from apex._fit import BINDING, CPU_LIBRARY, GPU_LIBRARY, Torch, find_library, numbers, too_old
from apex._installation.machine import is_same, read_text
from apex._installation.toolkits import catalog

Record = dict[str, Any]
CONDA_NAMES = {"torch": ("pytorch",), "apex": ("apex", "apex-rocm", "nvidia-apex")}


def read_json(path: Path) -> Record:
    """Return {} for a file that is absent or damaged."""
    with suppress(ValueError):
        if isinstance(value := json.loads(read_text(path)), dict):
            return value
    return {}


def listing(folder: Path, pattern: str) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.glob(pattern))
    return []


def is_within(path: str | Path, folder: str | Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def conda_record(prefix: Path, *names: str) -> Record | None:
    for file in (file for name in names for file in listing(prefix, f"conda-meta/{name}-*.json")):
        name, *rest = file.stem.rsplit("-", 2)
        if name in names and len(rest) == 2:
            return {**read_json(file), "name": name, "version": rest[0], "build": rest[1]}
    return None


@dataclass
class Copy:
    """A torch or an apex that lies on sys.path."""

    name: str
    path: Path  # The package's folder, or a single module.

    @property
    def entry(self) -> Path:
        return self.path.parent

    @cached_property
    def conda_prefix(self) -> Path | None:
        prefix = self.entry.parent.parent.parent
        is_site = self.entry.name == "site-packages"
        return prefix if is_site and os.path.isdir(prefix / "conda-meta") else None

    @cached_property
    def record(self) -> Record | None:
        """What conda believes that it has put here."""
        return (
            conda_record(self.conda_prefix, *CONDA_NAMES[self.name]) if self.conda_prefix else None
        )

    @cached_property
    def distributions(self) -> list[Path]:
        return listing(self.entry, f"{self.name}-[0-9]*-info")

    @cached_property
    def from_pip(self) -> list[Path]:
        """The distributions that conda did not install."""
        return [folder for folder in self.distributions if not self._is_condas(folder)]

    def _is_condas(self, folder: Path) -> bool:
        installer = read_text(folder / "INSTALLER")
        if installer.strip() == "conda" or not self.record:
            return installer.strip() == "conda"
        # Some conda packages keep the INSTALLER that their build wrote.
        sizes = (
            path.get("size_in_bytes")
            for path in (self.record.get("paths_data") or {}).get("paths", [])
            if path.get("_path", "").endswith(f"/{folder.name}/INSTALLER")
        )
        return not installer or len(installer) in sizes

    @property
    def has_strays(self) -> bool:
        """Whether lib/ holds libraries that conda did not put there.

        They are the one trace of pip where conda has written the same version over it.
        """
        own = (self.record or {}).get("files") or []
        names = {os.path.basename(path) for path in own if f"/{self.name}/lib/" in path}
        found = [] if os.path.islink(self.path / "lib") else listing(self.path, "lib/*.so*")
        return bool(names) and any(file.name not in names for file in found)

    @property
    def is_pixis(self) -> bool:
        """pixi would undo what pip does to one of its PyPI dependencies."""
        return any("pixi" in read_text(folder / "INSTALLER") for folder in self.from_pip)

    @property
    def source(self) -> str:
        if self.from_pip:
            return "pip"
        return "conda" if self.record or self.distributions else "unknown"

    @cached_property
    def is_ours(self) -> bool:
        # Another project's files may have been written over ours.
        return "apex._warnings" in read_text(self.path / "__init__.py")

    def constant(self, name: str) -> str | None:
        text = read_text(self.path / ("version.py" if self.name == "torch" else "__init__.py"))
        found = re.search(rf"^{name}\b[^=\n]*= *['\"]([^'\"\n]+)", text, re.M)
        return found[1] if found else None

    @property
    def version(self) -> str:
        named = (folder.stem.split("-")[1] for folder in self.distributions)
        return self.constant("__version__") or next(named, "of unknown version")

    def as_torch(self) -> Torch:
        return Torch(self.version, self.constant("cuda"), self.constant("hip"), str(self.path))


@dataclass
class Environment:
    python: str | None
    prefix: Path
    facts: dict[str, Any]  # From interpreter.facts(), or empty if Python does not start.

    def copies(self, name: str) -> list[Copy]:
        """In the order in which Python looks. A folder without __init__.py hides nothing."""
        paths = []
        # An editable install is found by a hook, not on sys.path.
        if origin := self.facts.get("origins", {}).get(name):
            file = Path(os.path.abspath(origin))
            paths.append(file.parent if file.stem == "__init__" else file)
        for entry in map(Path, self.facts.get("path", [])):
            if os.path.isfile(entry / name / "__init__.py"):
                paths.append(entry / name)
            elif os.path.isfile(entry / f"{name}.py"):
                paths.append(entry / f"{name}.py")
        unique = {os.path.realpath(path): path for path in reversed(paths)}
        return [Copy(name, path) for path in dict.fromkeys(paths) if path in unique.values()]

    @cached_property
    def torches(self) -> list[Copy]:
        return self.copies("torch")

    @cached_property
    def apexes(self) -> list[Copy]:
        return self.copies("apex")

    @property
    def torch(self) -> Copy | None:
        return self.torches[0] if self.torches else None

    @cached_property
    def apex(self) -> Copy | None:
        """Ours, wherever it stands. An installed one counts before bare sources."""
        ours = [copy for copy in self.apexes if copy.is_ours]
        return min(ours, key=lambda copy: not find_library(copy.path, CPU_LIBRARY), default=None)

    @property
    def is_outdated(self) -> bool:
        """Whether apex is from before 0.2, when each build was for one release of PyTorch."""
        return bool(self.apex and (0,) < numbers(self.apex.version) < (0, 2))

    @cached_property
    def build(self) -> _build.Build | None:
        """build.json, or else what conda's build string implies."""
        if not self.apex:
            return None
        toolkit = (self.apex.record or {}).get("build", "").partition("_")[0]
        implied = (known for known in catalog() if known.toolkit == toolkit)
        return _build.read(self.apex.path) or next(implied, None)

    @property
    def toolkit(self) -> str | None:
        return self.build.toolkit if self.build else None

    @property
    def has_kernels(self) -> bool:
        return bool(self.apex and find_library(self.apex.path, GPU_LIBRARY))

    @property
    def missing_libraries(self) -> list[str]:
        names = [CPU_LIBRARY, BINDING, *[GPU_LIBRARY] * (self.backend != "cpu")]
        return [name for name in names if self.apex and not find_library(self.apex.path, name)]

    @property
    def backend(self) -> str:
        if self.build:
            return self.build.backend
        return "cpu" if not self.has_kernels else "rocm" if self._has_hip else "cuda"

    @property
    def _has_hip(self) -> bool:
        return bool(self.torch and self.torch.constant("hip"))

    @cached_property
    def conda(self) -> Path | None:
        """The conda environment to mend: this one, or the one below a venv that holds apex."""
        if os.path.isdir(self.prefix / "conda-meta"):
            return self.prefix
        return self.apex.conda_prefix if self.apex and self.apex.record else None

    def record(self, *names: str) -> Record | None:
        return conda_record(self.conda, *names) if self.conda else None

    @cached_property
    def package(self) -> Record | None:
        """conda's record of our apex, unless pip has replaced that with a wheel of ours."""
        record = self.record("apex", "apex-rocm")
        is_ours = record and re.match(r"(cpu|cuda[0-9]+|rocm[0-9]+)_", record["build"])
        return record if is_ours and not (self.apex and self.apex.from_pip) else None

    @cached_property
    def manager(self) -> str:
        """conda, mamba, micromamba, pixi, uv or pip."""
        if not self.conda:
            is_uv = re.search(r"^uv *=", read_text(self.prefix / "pyvenv.cfg"), re.M)
            return "uv" if is_uv else "pip"
        if os.path.exists(self.conda / "conda-meta/pixi"):
            return "pixi"
        return next(
            (name for name in ("micromamba", "mamba") if name in self.last_tool[1]), "conda"
        )

    @cached_property
    def history(self) -> str:
        return read_text(self.conda / "conda-meta/history") if self.conda else ""

    @cached_property
    def last_tool(self) -> tuple[str, str]:
        """The path and the name of the program that last changed the conda environment."""
        verbs = "create|install|update|upgrade|remove|uninstall|env"
        tools = re.findall(rf"^# cmd: (.+?) (?:{verbs}|-)", self.history, re.M) or [""]
        return tools[-1], os.path.basename(tools[-1].removesuffix("/__main__.py"))

    @cached_property
    def intruding_torch(self) -> Copy | None:
        """A torch that hides the environment's own. One that is meant to be in front is none."""
        if len(self.torches) < 2:
            return None
        first, second = self.torches[:2]
        is_home = is_within(first.entry, self.prefix) or (
            self.apex and is_same(first.entry, self.apex.entry)
        )
        is_bare = not self.conda and self.facts["prefix"] == self.facts["base_prefix"]
        is_meant = is_home or (is_bare and is_same(first.entry, self.facts["user_site"]))
        is_older = too_old(first.as_torch()) and not too_old(second.as_torch())
        return first if is_older or not is_meant else None
