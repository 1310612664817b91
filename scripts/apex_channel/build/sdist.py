"""Packs the sdist: the sources, and the backend in sdist/ that compiles them."""

import gzip
import io
import re
import sys
import tarfile
from pathlib import Path

from apex_channel.build.store import RECORD_FORMAT
from apex_channel.channel.passed_wheels import record_path
from apex_channel.plan.inputs import source_files
from apex_channel.util.errors import InputError
from apex_channel.util.files import display, replacing, sha256, write_json
from apex_channel.util.layout import Project

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# Where each source goes. The backend installs python/ as it finds it.
LAYOUT = {
    "LICENSE": "LICENSE",
    "sdist": "",
    "csrc": "csrc",
    "python": "python",
    "tests/suite": "python/apex/tests",
}
# Equal sources give equal bytes, so a second upload finds its file there already.
DATE = 1577836800


def build_sdist(project: Project, folder: Path) -> Path:
    """The sdist of sources whose wheels have passed, with the record that `upload` asks for."""
    path = write_sdist(project, folder)
    write_json(record_path(path), {"format": RECORD_FORMAT, "sha256": sha256(path)})
    return path


def write_sdist(project: Project, folder: Path) -> Path:
    files = {}
    for source, place in LAYOUT.items():
        if not (top := project.root / source).exists():
            raise InputError(f"the sdist needs {display(top)}. Restore it, or check --project.")
        for file in source_files(top):
            if not file.name.startswith(".") and not file.name.endswith("~"):
                files[str(place / file.relative_to(top))] = file.read_bytes()
    version, files["PKG-INFO"] = _metadata(project.root / "python")
    del files["python/pyproject.toml"]
    path = folder / f"apex-{version}.tar.gz"
    with (
        replacing(path) as writer,
        gzip.GzipFile("", "wb", fileobj=writer, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        for name, data in sorted(files.items()):
            member = tarfile.TarInfo(f"apex-{version}/{name}")
            member.size, member.mtime = len(data), DATE
            archive.addfile(member, io.BytesIO(data))
    return path


def _metadata(package: Path) -> tuple[str, bytes]:
    """The version, and PKG-INFO."""
    try:
        table = tomllib.loads((package / "pyproject.toml").read_text("utf-8-sig"))["project"]
        source = (package / "apex" / "__init__.py").read_text("utf-8-sig")
        (version,) = re.findall(r'(?m)^__version__ = "([\w.]+)"', source)
        lines = [
            # From 2.2 on, the wheel could not add its toolkit to the version.
            "Metadata-Version: 2.1",
            f"Name: {table['name']}",
            f"Version: {version}",
            f"Summary: {table['description']}",
            f"License: {table['license']}",
            f"Requires-Python: {table['requires-python']}",
        ]
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"cannot read the name and the version in {display(package)}: {error!r}. "
            "Check its pyproject.toml, and __version__ in apex/__init__.py."
        ) from error
    return version, "\n".join([*lines, ""]).encode()
