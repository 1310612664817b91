"""Toy wheels as the command `wheels` leaves them, and pip and uv to install them with."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from html import unescape
from pathlib import Path
from posixpath import normpath
from urllib.parse import unquote

from apex_channel.build.sdist import build_sdist
from apex_channel.util.layout import Project
from loopback import HOST
from publishing import Built, sha
from toy import CHECKOUT, Toy

RUN = {"python": "3.13", "torch": "2.10.0", "tests": {"passed": 9}, "gpu_tests": {"skipped": 2}}
# Stands in for gh where releases are immutable, and keeps each in a folder beside itself.
GH = """
import hashlib, json, os, pathlib, shutil, sys
_, action, tag, *rest = sys.argv[1:]
release = pathlib.Path(__file__).parent / tag
draft = release.with_name(f"{tag}.draft")
if action == "create":
    release.mkdir()
    if "--draft" in rest:
        draft.touch()
elif not release.is_dir():
    sys.exit("release not found")
elif action == "view":
    shas = {f.name: hashlib.sha256(f.read_bytes()).hexdigest() for f in release.iterdir()}
    old = os.environ.get("NO_DIGESTS")
    assets = [{"name": n, "digest": None if old else "sha256:" + d} for n, d in shas.items()]
    print(json.dumps({"assets": assets, "isDraft": draft.exists()}))
elif action == "download":
    shutil.copy(release / rest[rest.index("--pattern") + 1], rest[rest.index("--output") + 1])
elif action == "edit" and rest == ["--draft=false"]:
    draft.unlink()
elif not draft.exists():
    sys.exit("HTTP 422: Cannot upload assets to an immutable release.")
elif os.environ.get("FAIL_AT", "/never") in rest[0]:
    sys.exit("HTTP 502")
elif (release / os.path.basename(rest[0])).exists():
    sys.exit("asset under the same name already exists")
else:
    shutil.copy(rest[0], release)
"""


def write_gh(folder):
    folder.mkdir(exist_ok=True)
    (folder / "gh").write_text(f"#!{sys.executable} -IS{GH}")
    (folder / "gh").chmod(0o755)


def write_wheel(folder, version, name="apex", python=">=3.9", requires=(), content="", build=""):
    info = f"{name}-{version}.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Python: {python}", *(f"Requires-Dist: {one}" for one in requires)]
    files = {f"{name}/__init__.py": f"# {content}\n", f"{info}/METADATA": "\n".join([*lines, ""])}
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/RECORD"] = "".join(f"{one},,\n" for one in [*files, f"{info}/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(
        path := folder / f"{name}-{version}{build}-py3-none-any.whl", "w"
    ) as archive:
        for file, text in files.items():
            archive.writestr(zipfile.ZipInfo(file), text)
    return path


def write_sources(toy, version):
    """The least that an sdist is made of."""
    for name in ("LICENSE", "sdist/one", "csrc/one", "tests/suite/one"):
        toy.write(name, name)
    toy.write("python/apex/__init__.py", f'__version__ = "{version}"')
    shutil.copy(CHECKOUT / "python/pyproject.toml", toy.root / "python")


class Wheelhouse(Built):
    def __init__(self, root, *toolkits, **options):
        super().__init__(root)
        self.folder = root / "wheels"
        for toolkit in toolkits:
            self.add_wheel(toolkit, **options)

    def add_wheel(self, toolkit, version="0.1.0", **options):
        path = write_wheel(self.folder / toolkit, f"{version}+{toolkit}", **options)
        record = {"format": 1, "sha256": sha(path.read_bytes()), "toolkit": toolkit, "tests": [RUN]}
        path.with_name(f"{path.name}.json").write_text(json.dumps(record))
        self.files[str(path.relative_to(self.root))] = path
        return path

    def add_sdist(self):
        """Of version 0.1.0. Returns its path within a channel."""
        with tempfile.TemporaryDirectory() as folder:
            write_sources(Toy(Path(folder)), "0.1.0")
            path = build_sdist(Project(Path(folder)), self.folder)
        return str(path.relative_to(self.root))


def listed(place):
    """The wheels that a channel's indexes offer. Each must be there, whole."""
    hashes = {}
    for page in (name for name in place.names() if re.search(r"/apex/(index.html)?$", name)):
        for link, digest in re.findall(r'href="(.*?)#sha256=(\w+)"', place.get(page).decode()):
            hashes[file := normpath(f"{page.rpartition('/')[0]}/{unquote(link)}")] = digest
            assert sha(place.get(file)) == digest
    return hashes


def pip_lines(page):
    """The commands on a channel's page."""
    lines = re.findall(r"<code>(pip .*?)</code>", page.decode())
    return [unescape(re.sub(r"<.*?>", "", line)) for line in lines]


class Venv:
    """An empty one, whose installers have no settings and no index but those given."""

    def __init__(self, root, installer):
        venv.create(root, symlinks=True)
        self.root, self.python = root, root / "bin/python"
        self.site = next(root.glob("lib/python*/site-packages"))
        self.command = {
            "pip": [sys.executable, "-m", "pip", "--python", self.python, "install"],
            "uv": [shutil.which("uv"), "pip", "install", "--python", self.python],
        }[installer]
        self.env = {"PATH": "/usr/bin:/bin", "HOME": str(root.parent), "no_proxy": HOST}
        self.env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        self.env |= {"UV_NO_CONFIG": "1"}

    def install(self, *arguments, succeeds=True, **env):
        done = subprocess.run(
            [*self.command, *arguments],
            env=self.env | env,
            cwd=self.root.parent,
            capture_output=True,
            text=True,
        )
        assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
        return done.stdout + done.stderr

    @property
    def installed(self):
        return {path.stem for path in self.site.glob("*.dist-info")}
