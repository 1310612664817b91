"""The package requires another that the recipe does not promise, by conda's or pip's metadata."""

import re
from collections.abc import Iterator
from importlib.metadata import Distribution

from apex_channel.build.audit.package import Package, spec_name
from apex_channel.plan.promises import unpromised


def check(package: Package) -> Iterator[str]:
    globs, environment = package.promises.requires, package.environment
    if globs is None:
        return
    if unwanted := unpromised(map(spec_name, environment.record(package.name).depends), globs):
        yield (
            f"{package.name} requires the unpromised {unwanted}. Remove them from "
            "requirements.run, list them in ignore_run_exports, or add them to "
            "extra.audit.requires."
        )
    for file in environment.files(package.name):
        if file.endswith(".dist-info/METADATA"):
            specs = Distribution.at((environment.prefix / file).parent).requires or []
            names = (re.split(r"[^\w.-]", s)[0].lower() for s in specs if "extra ==" not in s)
            if unwanted := unpromised(names, globs):
                yield (
                    f"{file} requires the unpromised {unwanted}. Remove them from the Python "
                    "project's dependencies, or add them to extra.audit.requires."
                )
