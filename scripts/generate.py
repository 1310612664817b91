"""Writes the install page's table, the doctor's list of toolkits and the command reference."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from apex_channel.channel.variant import Variant
from apex_channel.cli.parser import COMMANDS, Argument
from apex_channel.plan.variant_files import load_variants
from apex_channel.util.errors import DriverError, InputError
from apex_channel.util.layout import Project, find_project
from apex_channel.util.platforms import ARM, MACHINES

PAGE, CATALOG = "docs/using/install.md", "python/apex/_installation/toolkits.json"
REFERENCE = "docs/channel/commands.md"
INTRODUCTION = """\
# Commands

Run each as `pixi run COMMAND`, or as `apex-channel COMMAND` where pip has installed the driver.
An option that is shown with `...` may be repeated.
<!-- `pixi run reference` writes this page from the driver's parser. -->
"""
START, END = "<!-- `pixi run variant-table` writes this table. -->\n", "<!-- End of the table. -->"
# The first compute capability of each generation.
GENERATIONS = {
    50: "Maxwell",
    60: "Pascal",
    70: "Volta",
    75: "Turing",
    80: "Ampere",
    90: "Hopper",
    100: "Blackwell",
}
# The first driver for each major version of CUDA.
DRIVERS = {12: 525, 13: 580}
OLDEST_HIP = 6  # As in python/apex/_fit.py.


def generate(project: Project) -> dict[Path, str]:
    """The text that each file should have."""
    # None of them names a PyTorch, so a new release of it changes its variant file alone.
    toolkits = sorted(
        {one.toolkit_id: one for one in load_variants(project)}.values(),
        key=lambda one: one.platform,
    )
    page = project.root / PAGE
    before, start, rest = page.read_text("utf-8").partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        raise InputError(f"{page} has no place for the table. Add the lines\n{START}{END}")
    rows = ["| Toolkit | GPUs | Driver | glibc |", "|---|---|---|---|"]
    table = "\n".join(["", *rows, *map(_row, toolkits), "", ""])
    catalog = ",\n".join(f"  {json.dumps(_entry(variant))}" for variant in toolkits)
    return {
        page: before + START + table + END + after,
        project.root / CATALOG: f"[\n{catalog}\n]\n",
        project.root / REFERENCE: "\n".join(_reference()),
    }


def _reference() -> Iterator[str]:
    """An option that an earlier command has, with the same meaning, is only named."""
    yield INTRODUCTION
    first: dict[Argument, str] = {}
    for name, command in COMMANDS.items():
        yield f"## {name}\n\n{command.help[0].upper()}{command.help[1:]}.\n"
        own = [one for one in command.arguments if first.setdefault(one, name) == name]
        rows = [f"| `{one.form}` | {one.help} |" for one in own]
        yield from ["| Argument | Meaning |", "|---|---|", *rows, ""] if own else []
        if links := [f"[`{a.names[0]}`](#{first[a]})" for a in command.arguments if a not in own]:
            yield f"It takes {', '.join(links)} as above.\n"


def _architectures(variant: Variant) -> str:
    return variant.values.get("cuda_architectures") or variant.values.get("hip_architectures", "")


def _entry(variant: Variant) -> dict[str, object]:
    return {
        "machine": MACHINES[variant.platform],
        "toolkit": variant.toolkit,
        "toolkit_version": variant.cuda or variant.rocm,
        "architectures": _architectures(variant),
        "glibc": variant.values.get("c_stdlib_version"),
    }


def _row(variant: Variant) -> str:
    gpus, driver = _architectures(variant).replace(";", ", ") or "none", "none"
    if variant.cuda:
        major = Version(variant.cuda).major
        driver = f"CUDA {major}.0" + (f" (release {DRIVERS[major]})" if major in DRIVERS else "")
        if codes := sorted(map(int, re.findall(r"[0-9]+", gpus))):
            gpus = " to ".join(dict.fromkeys(map(_capability, (codes[0], codes[-1]))))
    elif variant.rocm:
        majors = map(str, range(OLDEST_HIP, Version(variant.rocm).major + 1))
        driver = f"PyTorch's HIP {' or '.join(majors)}"
    glibc = variant.values.get("c_stdlib_version", "")
    name = f"`{variant.toolkit}`" + (" on Arm" if variant.platform == ARM else "")
    return f"| {name} | {gpus} | {driver} | {glibc} |"


def _capability(code: int) -> str:
    names = [f" ({name})" for start, name in GENERATIONS.items() if start <= code]
    return f"{code // 10}.{code % 10}{''.join(names[-1:])}"


if __name__ == "__main__":
    try:
        for path, text in generate(find_project(None)).items():
            path.write_text(text, "utf-8")
    except (DriverError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
