"""Reads and writes apex/build.json, in which a package says what it was built for.

    format           1. Raised when a field changes its meaning; readers ignore unknown fields.
    packaging        "conda", "wheel", or "sdist" for a build on the user's machine
    toolkit          "cpu", or a backend and a version, such as "cuda129" or "rocm63"
    backend          "cpu", "cuda" or "rocm"
    toolkit_version  the version of nvcc or of ROCm, such as "12.9"; null for "cpu"
    architectures    the GPU code, as CMake lists it: ["80-real", "90"] or ["gfx942"]
    least_driver     the CUDA version that the driver must support; null unless "cuda"
    glibc            the oldest glibc that the libraries run on; null if not known

This file needs only the standard library. A packager runs it as a script, or loads it by its path
and calls `Build.of(...).write(folder)`:

    python apex/_build.py FOLDER --packaging wheel --toolkit cuda129 --toolkit-version 12.9 \\
        --architectures "80-real;90" --glibc 2.17
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import NamedTuple

FILE = "build.json"
FORMAT = 1
PACKAGINGS = ("conda", "wheel", "sdist")


class Build(NamedTuple):
    packaging: str
    toolkit: str
    backend: str
    toolkit_version: str | None
    architectures: list[str]
    least_driver: str | None
    glibc: str | None

    @staticmethod
    def of(
        packaging: str,
        toolkit: str,
        toolkit_version: str | None = None,
        architectures: str = "",
        glibc: str | None = None,
    ) -> Build:
        """Derive the other fields. `architectures` is CMake's list, with semicolons."""
        if packaging not in PACKAGINGS:
            raise ValueError(f"{packaging!r} is no packaging. Use one of {', '.join(PACKAGINGS)}.")
        backend = toolkit[:4] if toolkit[:4] in ("cuda", "rocm") else "cpu"
        if backend == "cpu":
            return Build(packaging, toolkit, backend, None, [], None, glibc or None)
        if not (release := re.match(r"([0-9]+)\.[0-9]+", toolkit_version or "")):
            raise ValueError(f"The toolkit {toolkit} needs its version, written like 12.9.")
        # Static cudart runs on any driver of its major version.
        driver = f"{release[1]}.0" if backend == "cuda" else None
        codes = architectures.replace(";", " ").split()
        return Build(packaging, toolkit, backend, release[0], codes, driver, glibc or None)

    def write(self, package: Path | str) -> None:
        """Write the file into the folder that holds apex's __init__.py."""
        text = json.dumps({"format": FORMAT, **self._asdict()}, indent=2)
        Path(package, FILE).write_text(text + "\n", "utf-8")


def read(package: Path) -> Build | None:
    """Return None if the file is absent, damaged or of another format: apex works without it."""
    try:
        fields = json.loads((package / FILE).read_bytes())
        if fields["format"] != FORMAT:
            return None
        return Build.of(
            fields["packaging"],
            fields["toolkit"],
            fields["toolkit_version"],
            ";".join(fields["architectures"]),
            fields["glibc"],
        )
    except (OSError, ValueError, LookupError, TypeError):
        return None


def main() -> None:
    import argparse

    parser = argparse.ArgumentParser(description=f"Write {FILE}.")
    parser.add_argument("package", help="the folder that holds apex's __init__.py")
    parser.add_argument("--packaging", required=True, choices=PACKAGINGS)
    parser.add_argument("--toolkit", required=True)
    parser.add_argument("--toolkit-version")
    parser.add_argument("--architectures", default="")
    parser.add_argument("--glibc")
    options = vars(parser.parse_args())
    package = options.pop("package")
    try:
        Build.of(**options).write(package)
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
