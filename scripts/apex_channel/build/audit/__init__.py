"""Holds the files of a built package to its metadata and to its recipe's promises."""

from collections.abc import Mapping
from pathlib import Path

from apex_channel.build.audit import checks, symbol_too_new
from apex_channel.build.audit.elf import Damaged, is_elf, read_binary
from apex_channel.build.audit.package import Environment, Package
from apex_channel.plan.promises import read_promises

CHECKS = (
    checks.wrong_machine,
    checks.wrong_gpu_code,
    checks.outside_path,
    checks.undeclared_library,
    symbol_too_new.check,
    checks.leaked_symbol,
    checks.foreign_symbol,
    checks.unwanted_requirement,
)


def audit(prefix: Path, name: str, promises: Mapping[str, object]) -> list[str]:
    """The faults of the package `name` installed in `prefix`, each with its cause and remedy."""
    promised = read_promises(promises)
    environment = Environment(prefix)
    if name not in environment.names:
        return [f"{name} is not installed in {prefix}. Install it before auditing it."]
    files = [file for file in environment.files(name) if is_elf(environment.prefix / file)]

    faults, binaries = [], []
    for file in files:
        try:
            if binary := read_binary(environment.prefix, file, promised):
                binaries.append(binary)
        except Damaged as error:
            faults.append(f"{error} Check the steps that write, strip or patch it.")
    # The checks would blame the package for lacking what an unreadable file holds.
    if faults:
        return faults
    package = Package(environment, name, binaries, promised, environment.record(name).subdir)
    return [fault for check in CHECKS for fault in check(package)]
