"""Lays the files of conda packages out as a wheel. The same packages give the same bytes."""

import json
import os
import re
import shutil
import sys
import time
from pathlib import Path

from rattler.package_streaming import extract

from apex_channel.build.audit.wheel import LIBRARIES, audit_wheel, least_glibc, platforms
from apex_channel.build.store import Store
from apex_channel.plan.recipes import DIGEST_LENGTH
from apex_channel.plan.wheels import KERNELS, WheelPlan
from apex_channel.util.errors import AuditError, BuildError
from apex_channel.util.files import sha256
from apex_channel.util.processes import Command, run_logged

# What pip added when the recipe installed the modules, and what describes that install's wheel.
DROPPED = ("INSTALLER", "RECORD", "REQUESTED", "direct_url.json", "WHEEL")


def make_wheel(plan: WheelPlan, store: Store, scratch: Path, log: Path) -> Path:
    """Returns it once it has passed the audit."""
    packages = [_unpack(store.path(build), scratch / build.id) for build in plan.parts]
    glibc = _lay_out(plan, packages, root := scratch / "wheel", log)
    (info,) = root.glob("*.dist-info")
    fields = ["Wheel-Version: 1.0", "Generator: apex-channel", "Root-Is-Purelib: false"]
    fields += [f"Tag: py3-none-{platform}" for platform in platforms(glibc, plan.variant.platform)]
    (info / "WHEEL").write_text("\n".join([*fields, ""]))
    for path in filter(Path.is_file, root.rglob("*")):
        path.chmod(0o755 if path.is_relative_to(root / LIBRARIES) else 0o644)

    # Of two wheels of one version pip takes the higher build tag, so that starts with the time of
    # the newest package. Its digest is of the compressed bytes, so that shards with different
    # zlibs never give one name to two files.
    indexes = (json.loads((one / "info" / "index.json").read_bytes()) for one in packages)
    newest = time.gmtime(max(index["timestamp"] for index in indexes) // 1000)
    digest = sha256(_pack(root, "0", log))[:DIGEST_LENGTH]
    wheel = _pack(root, f"{time.strftime('%Y%m%d%H%M%S', newest)}h{digest}", log)
    if faults := audit_wheel(wheel, plan, packages, scratch / "audit"):
        raise AuditError("\n".join(["the audit found:", *faults]))
    return wheel


def _unpack(package: Path, folder: Path) -> Path:
    try:
        extract(package, folder)
    except Exception as error:  # py-rattler exports no type for these errors.
        raise BuildError(
            f"cannot unpack {package.name}: {error}. Check the disk, run `clean`, and run again."
        ) from error
    return folder


def _lay_out(plan: WheelPlan, packages: list[Path], root: Path, log: Path) -> str:
    """Returns the oldest glibc that its libraries load on."""
    *compiled, modules = packages
    infos = list(modules.glob("site-packages/apex-*.dist-info"))
    if len(infos) != 1:
        raise BuildError(f"{modules.name} is not the noarch Python package apex. Check its recipe.")
    litter = shutil.ignore_patterns("*.pyc", "__pycache__", *DROPPED)
    shutil.copytree(modules / "site-packages", root, ignore=litter)
    (root / LIBRARIES).mkdir(exist_ok=True)
    for library in (one for folder in compiled for one in folder.glob("lib/libapex*")):
        shutil.copy(library, root / LIBRARIES)

    glibc, kernels = least_glibc(root / LIBRARIES), plan.part(KERNELS)
    options = ["--packaging=wheel", f"--toolkit={plan.variant.toolkit}", f"--glibc={glibc}"]
    options += [f"--toolkit-version={plan.variant.cuda or plan.variant.rocm or ''}"]
    options += [f"--architectures={kernels.promises.get('gpu_code', '') if kernels else ''}"]
    if _python(["-I", root / "apex/_build.py", root / "apex", *options], log):
        raise BuildError("cannot write build.json. Check the variant file.")

    version = f"{plan.parts[-1].version}+{plan.variant.toolkit}"
    info = (root / infos[0].name).rename(root / f"apex-{version}.dist-info")
    shutil.copytree(modules / "info" / "licenses", info / "licenses", dirs_exist_ok=True)
    licences = sorted(filter(Path.is_file, (info / "licenses").rglob("*")))
    head, _, body = (info / "METADATA").read_text("utf-8").partition("\n\n")
    head = re.sub(r"(?m)^Version:.*", f"Version: {version}", head)
    lines = [line for line in head.splitlines() if not line.startswith("License-File:")]
    lines += [f"License-File: {one.relative_to(info / 'licenses')}" for one in licences]
    (info / "METADATA").write_text("\n".join([*lines, "", body]), encoding="utf-8")
    return glibc


def _pack(root: Path, build_tag: str, log: Path) -> Path:
    options = [f"--dest-dir={root.parent}", f"--build-number={build_tag}"]
    if _python(["-m", "wheel", "pack", root, *options], log):
        raise BuildError("`wheel pack` failed. Check the free disk space.")
    return next(root.parent.glob(f"apex-*-{build_tag}-py3-*.whl"))


def _python(arguments: Command, log: Path) -> int:
    """`wheel` dates every member 1980, whatever its file says."""
    variables = {**os.environ, "SOURCE_DATE_EPOCH": "0"}
    return run_logged([sys.executable, *arguments], log, log.parent, variables)
