"""Lays the files of conda packages out as a wheel. The same packages give the same bytes."""

import base64
import csv
import hashlib
import io
import json
import shutil
import subprocess
import sys
import time
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from rattler.package_streaming import extract

from apex_channel.build.audit import manylinux
from apex_channel.build.store import Store
from apex_channel.plan.recipes import DIGEST_LENGTH
from apex_channel.plan.wheels import WheelPlan
from apex_channel.util.errors import BuildError
from apex_channel.util.files import sha256

# Raised when the same packages would give another wheel.
FORMAT = 2
LIBRARIES = "apex/lib"
# What pip added when the recipe installed the modules, and what describes that install's wheel.
DROPPED = ("INSTALLER", "RECORD", "REQUESTED", "direct_url.json", "WHEEL")


def unpack(plan: WheelPlan, store: Store, scratch: Path) -> list[Path]:
    """The folder of each package, in the order of the plan's builds."""
    for build in plan.builds:
        try:
            extract(store.path(build), scratch / build.id)
        except Exception as error:  # py-rattler exports no type for these errors.
            raise BuildError(
                f"cannot unpack {build.id}: {error}. Check the disk, run `clean`, and run again."
            ) from error
    return [scratch / build.id for build in plan.builds]


def pack(plan: WheelPlan, packages: Sequence[Path], scratch: Path) -> Path:
    """Takes the unpacked packages, and returns the wheel, which is written into `scratch`."""
    *compiled, modules = packages
    root = scratch / "wheel"
    infos = list(modules.glob("site-packages/apex-*.dist-info"))
    if len(infos) != 1:
        raise BuildError(
            f"{plan.modules.id} is not the noarch Python package apex. Check its recipe."
        )
    shutil.copytree(modules / "site-packages", root)
    (root / LIBRARIES).mkdir(exist_ok=True)
    for folder in compiled:
        for library in folder.glob("lib/libapex*"):
            shutil.copy(library, root / LIBRARIES)
    glibc = manylinux.least_glibc(root / LIBRARIES)
    _describe(root / "apex", plan, glibc)

    version = f"{plan.modules.version}+{plan.toolkit}"
    info = (root / infos[0].name).rename(root / f"apex-{version}.dist-info")
    for name in DROPPED:
        (info / name).unlink(missing_ok=True)
    shutil.copytree(modules / "info" / "licenses", info / "licenses", dirs_exist_ok=True)
    _amend_metadata(info, version)
    wheel = scratch / "unnamed.whl"
    _add(wheel, root, _files(root), zipfile.ZIP_DEFLATED)

    # Of two wheels of one version pip takes the higher build tag, so that starts with the time of
    # the newest package. Its digest is of the compressed bytes, and the rest is not compressed, so
    # that shards with different zlibs never give one name to two files.
    indexes = (json.loads((one / "info" / "index.json").read_bytes()) for one in packages)
    newest = time.gmtime(max(index["timestamp"] for index in indexes) // 1000)
    build_tag = f"{time.strftime('%Y%m%d%H%M%S', newest)}h{sha256(wheel)[:DIGEST_LENGTH]}"
    platforms = manylinux.platforms(glibc)
    fields = ["Wheel-Version: 1.0", "Generator: apex-channel", "Root-Is-Purelib: false"]
    fields += [f"Build: {build_tag}", *(f"Tag: py3-none-{one}" for one in platforms)]
    (info / "WHEEL").write_text("\n".join([*fields, ""]))
    record = f"{_record(root)}{info.name}/RECORD,,\n"
    (info / "RECORD").write_text(record, encoding="utf-8")
    _add(wheel, root, [f"{info.name}/WHEEL", f"{info.name}/RECORD"], zipfile.ZIP_STORED)
    return wheel.rename(scratch / f"apex-{version}-{build_tag}-py3-none-{'.'.join(platforms)}.whl")


def _describe(package: Path, plan: WheelPlan, glibc: str) -> None:
    """Replaces the conda package's build.json."""
    options = {
        "packaging": "wheel",
        "toolkit": plan.toolkit,
        "toolkit-version": plan.variant.cuda or plan.variant.rocm or "",
        "architectures": plan.kernels.promises.get("gpu_code", "") if plan.kernels else "",
        "glibc": glibc,
    }
    command = [sys.executable, "-I", str(package / "_build.py"), str(package)]
    command += [f"--{name}={value}" for name, value in options.items()]
    result = subprocess.run(command, capture_output=True, errors="replace")
    if result.returncode:
        raise BuildError(f"cannot write build.json. Check the variant file.\n{result.stderr}")


def _amend_metadata(info: Path, version: str) -> None:
    head, _, body = (info / "METADATA").read_text("utf-8").partition("\n\n")
    lines = [
        f"Version: {version}" if line.startswith("Version:") else line
        for line in head.splitlines()
        if not line.startswith("License-File:")
    ]
    lines += [f"License-File: {name}" for name in _files(info / "licenses")]
    (info / "METADATA").write_text("\n".join([*lines, "", body]), encoding="utf-8")


def _files(root: Path) -> list[str]:
    """The metadata comes last, as the format recommends."""
    paths = (path for path in root.rglob("*") if path.is_file())
    names = (str(path.relative_to(root)) for path in paths if path.suffix != ".pyc")
    return sorted(names, key=lambda name: (".dist-info/" in name, name))


def _record(root: Path) -> str:
    text = io.StringIO()
    for name in _files(root):
        data = (root / name).read_bytes()
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        csv.writer(text, lineterminator="\n").writerow([name, f"sha256={digest}", len(data)])
    return text.getvalue()


def _add(wheel: Path, root: Path, names: Iterable[str], compression: int) -> None:
    with zipfile.ZipFile(wheel, "a") as archive:
        for name in names:
            entry = zipfile.ZipInfo(name)  # Dated 1980, whatever the file says.
            entry.external_attr = (0o100755 if name.startswith(LIBRARIES) else 0o100644) << 16
            archive.writestr(entry, (root / name).read_bytes(), compression)
