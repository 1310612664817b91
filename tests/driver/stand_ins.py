"""Conda packages that hold little more than their metadata, for questions to a solver."""

import io
import json
import tarfile

EARLIER = 1_700_000_000_000


def add_package(
    channel, name, version, build="0", number=0, depends=(), constrains=(), at=EARLIER, files=None
):
    """`files` maps paths to text. The channel is left to be indexed."""
    index = {"name": name, "version": version, "build": build, "build_number": number}
    index |= {"depends": depends, "constrains": constrains, "subdir": "linux-64", "timestamp": at}
    files = files or {}
    paths = [
        {"_path": path, "path_type": "hardlink", "size_in_bytes": len(text)}
        for path, text in files.items()
    ]
    info = {"info/index.json": json.dumps(index), "info/files": "\n".join(files)}
    info["info/paths.json"] = json.dumps({"paths": paths, "paths_version": 1})
    (channel / "linux-64").mkdir(parents=True, exist_ok=True)
    with tarfile.open(channel / f"linux-64/{name}-{version}-{build}.tar.bz2", "w:bz2") as archive:
        for path, text in (info | files).items():
            entry = tarfile.TarInfo(path)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
