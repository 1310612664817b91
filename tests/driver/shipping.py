"""Writes channels whose packages ship tests, with no builder. That takes milliseconds."""

import hashlib
import io
import json
import tarfile
import zipfile
from pathlib import Path

import zstandard

from bare_channels import update_indexes

ON_GPU = '<properties><property name="gpu" value="true"/></properties>'
# As the shipped suite does it: the GPU test skips itself unless it finds one.
SUITE = f"""cat >junit.xml <<END
<testsuite><testcase classname="t" name="cpu"/>
<testcase classname="t" name="gpu">{ON_GPU}$([ $HAS_GPU ] || echo '<skipped/>')</testcase>
</testsuite>
END"""


def ship(channel: Path, build: str, test=SUITE, *, requires=(), modules=None, **index) -> Path:
    """Adds a package, by default named app. `modules` holds the text of each Python file."""
    index = {"name": "app", "version": "1.0", "build": build, "build_number": 0} | index
    index |= {"subdir": "noarch", "noarch": "python" if modules else "generic"}
    files = {f"site-packages/{name}": text for name, text in (modules or {}).items()}
    files[f"share/{index['name']}.txt"] = f"{index['version']} {build}"
    paths = [
        {
            "_path": name,
            "path_type": "hardlink",
            "sha256": hashlib.sha256(text.encode()).hexdigest(),
            "size_in_bytes": len(text.encode()),
        }
        for name, text in files.items()
    ]
    tests = [{"script": {"content": test}, "requirements": {"run": list(requires)}}]
    info = {
        "info/index.json": json.dumps(index),
        "info/paths.json": json.dumps({"paths": paths, "paths_version": 1}),
        "info/tests/tests.yaml": json.dumps(tests if test else []),
    }
    stem = f"{index['name']}-{index['version']}-{build}"
    file = channel / "noarch" / f"{stem}.conda"
    file.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("metadata.json", '{"conda_pkg_format_version": 2}')
        archive.writestr(f"pkg-{stem}.tar.zst", _packed(files))
        archive.writestr(f"info-{stem}.tar.zst", _packed(info))
    update_indexes(channel)
    return file


def _packed(files: dict[str, str]) -> bytes:
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return zstandard.compress(data.getvalue())
