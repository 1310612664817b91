"""A symbol version is newer than the oldest glibc, libstdc++ or libgcc that the package admits.

The floor is read from the package's own record. What is installed beside it is the newest
release, and would hide the mistake.
"""

import re
from collections.abc import Iterator

import rattler
from rattler import Version

from apex_channel.build.audit.package import Package
from apex_channel.channel.packages import spec_name

# The newest GLIBCXX and CXXABI of each major release of gcc. Major releases are all that the
# compilers' run exports tell apart.
NEWEST_IN_GCC = {
    4: ("3.4.20", "1.3.8"),
    5: ("3.4.21", "1.3.9"),
    6: ("3.4.22", "1.3.10"),
    7: ("3.4.24", "1.3.11"),
    8: ("3.4.25", "1.3.11"),
    9: ("3.4.28", "1.3.12"),
    11: ("3.4.29", "1.3.13"),
    12: ("3.4.30", "1.3.13"),
    13: ("3.4.32", "1.3.14"),
    14: ("3.4.33", "1.3.15"),
    15: ("3.4.34", "1.3.15"),
    16: ("3.4.36", "1.3.17"),
}
UNNUMBERED = {"GLIBC_ABI_DT_RELR": "2.36"}
NUMBERED = re.compile(r"(GLIBC|GLIBCXX|CXXABI|GCC)_([0-9]{1,4}(?:\.[0-9]{1,4})*)")
GCC_RUNTIMES = {"libstdc++.so.6": "libstdcxx", "libgcc_s.so.1": "libgcc"}


def check(package: Package) -> Iterator[str]:
    for binary in package.binaries:
        newest: dict[str, tuple[Version, str]] = {}
        for library, versions in binary.versions.items():
            for version in versions:
                runtime, release = _runtime(package, library, version), first_release(version)
                if runtime and release and (runtime not in newest or release > newest[runtime][0]):
                    newest[runtime] = (release, version)
        for runtime, (release, version) in newest.items():
            floor = _declared_floor(package, runtime)
            if floor is None or floor < release:
                declares = f"admits {runtime} {floor}" if floor else f"sets no floor for {runtime}"
                older = "sysroot (c_stdlib_version)" if runtime == "__glibc" else "compiler"
                yield (
                    f"{binary.path} needs {version}, but {package.name} {declares}. Build with "
                    f"conda's {older} of the oldest release to support, or add \"{runtime} "
                    f'>={release}" to requirements.run.'
                )


def first_release(version: str) -> Version | None:
    """The release of glibc, or the major release of gcc, that brought a symbol version."""
    if version in UNNUMBERED:
        return Version(UNNUMBERED[version])
    if not (match := NUMBERED.fullmatch(version)):
        return None
    family, number = match.groups()
    if family == "GLIBC":
        return Version(number)
    if family == "GCC":
        return Version(number.partition(".")[0])
    table = {major: pair[family == "CXXABI"] for major, pair in NEWEST_IN_GCC.items()}
    majors = (major for major, newest in table.items() if Version(number) <= Version(newest))
    return Version(str(min(majors, default=max(table) + 1)))


def floor_of(specs: list[str]) -> Version | None:
    """The oldest version that all the match specs admit, or None if they set no lower bound."""
    ranges = [text for spec in specs if (text := rattler.MatchSpec(spec).version)]
    # The oldest is at a bound, or just past one.
    bounds = [bound for text in ranges for bound in re.findall(r"[0-9]+(?:\.[0-9]+)*", text)]
    candidates = sorted(map(Version, ["0", *bounds, *(f"{bound}.0.1" for bound in bounds)]))
    admitted = (v for v in candidates if all(rattler.VersionSpec(r).matches(v) for r in ranges))
    oldest = next(admitted, Version("0"))
    return oldest if oldest > Version("0") else None


def _runtime(package: Package, library: str, version: str) -> str | None:
    """The package whose floor must cover a symbol version."""
    if library not in GCC_RUNTIMES:
        return "__glibc" if version.startswith("GLIBC_") else None
    providers = package.providers(library, package.declared)
    # A bundled copy has no floor, and a missing dependency is undeclared_library's to report.
    return GCC_RUNTIMES[library] if providers and package.name not in providers else None


def _declared_floor(package: Package, runtime: str) -> Version | None:
    record = package.environment.record(package.name)
    # libgcc-ng and libstdcxx-ng, the former names, pin the present ones to their own version.
    names = (runtime, f"{runtime}-ng")
    return floor_of([s for s in (*record.depends, *record.constrains) if spec_name(s) in names])
