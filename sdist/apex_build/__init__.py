"""The sdist's build backend (PEP 517). It compiles apex's libraries, which need no PyTorch.

It uses only the standard library, of Python 3.9 or later.
"""

from __future__ import annotations

import runpy
import shutil
import tarfile
import tempfile
from pathlib import Path

from apex_build import archive, cmake
from apex_build.errors import BuildError
from apex_build.plan import make_plan

SOURCE = Path(__file__).resolve().parents[1]


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    return cmake.missing_tools()


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: object = None
) -> str:
    return archive.write_dist_info(SOURCE, Path(metadata_directory), make_plan().label).name


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None
) -> str:
    plan = make_plan()
    print(f"Building apex+{plan.label}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        site = Path(scratch, "site")
        shutil.copytree(SOURCE / "python", site)
        cmake.build(plan, SOURCE / "csrc", Path(scratch), site / "apex")
        # Importing it would import apex, and so torch, which may be absent or hidden.
        record = runpy.run_path(str(site / "apex" / "_build.py"))["Build"].of(
            "sdist", plan.toolkit, plan.nvcc and plan.nvcc.version, ";".join(plan.architectures)
        )
        record.write(site / "apex")
        dist_info = archive.write_dist_info(SOURCE, site, plan.label)
        return archive.write_wheel(dist_info, Path(wheel_directory)).name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    stem = f"apex-{archive.version(SOURCE)}"
    with tarfile.open(Path(sdist_directory, f"{stem}.tar.gz"), "w:gz") as tar:
        for name in ("PKG-INFO", "LICENSE", "pyproject.toml", "apex_build", "csrc", "python"):
            tar.add(
                SOURCE / name,
                f"{stem}/{name}",
                filter=lambda member: None if "__pycache__" in member.name else member,
            )
    return f"{stem}.tar.gz"


def build_editable(*arguments: object, **options: object) -> str:
    raise BuildError("apex cannot be installed as editable. Leave out -e.")
