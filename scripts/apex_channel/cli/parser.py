"""Every command with its arguments. The manual's reference is written from this table."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from apex_channel import __version__
from apex_channel.channel.targets import VISIBILITIES
from apex_channel.channel.targets import parse_folder as folder
from apex_channel.channel.targets import parse_target as target
from apex_channel.cli import build, clean, doctor, publish, use, values, verify
from apex_channel.net.tools import BUILDERS, RATTLER_BUILD
from apex_channel.plan.planner import AUTO
from apex_channel.plan.wheels import ALL
from apex_channel.util import resources
from apex_channel.util.layout import CHANNEL_NAME, DEFAULT_OUTPUT

DESCRIPTION = "Builds, tests and publishes a conda channel."
DEFAULT_CHANNEL = f"{DEFAULT_OUTPUT}/{CHANNEL_NAME}"


class Argument:
    """`form` is the flags and then the value's name, as in "--jobs -j N". "..." lets it repeat."""

    def __init__(self, form: str, text: str, kind: Callable[[str], Any] = str, **more: Any) -> None:
        words = form.removesuffix(" ...").split()
        self.names = [word for word in words if word.startswith("-")] or [more.pop("dest")]
        self.form = form
        self.help = f"{text} (default: {more['default']})" if "default" in more else text
        value: dict[str, Any] = {"type": kind, "metavar": words[-1]}
        value |= {"action": "append", "default": []} if form.endswith("...") else {}
        self.settings = ({"action": "store_true"} if words == self.names else value) | more


class Command:
    def __init__(self, name: str, run: Callable[[argparse.Namespace], int], text: str) -> None:
        self.run, self.help, self.arguments = run, text, list[Argument]()
        COMMANDS[name] = self

    def add(self, form: str, text: str, kind: Callable[[str], Any] = str, **more: Any) -> None:
        self.arguments.append(Argument(form, text, kind, **more))


COMMANDS: dict[str, Command] = {}
KINDS = "a folder, or a URL with s3://, anaconda://, prefix://, quetz:// or artifactory://"
ONLY = Argument("--only GLOB ...", "only the variants and wheels whose id or toolkit matches")
ONLY_OR_AUTO = Argument(
    ONLY.form,
    f"{ONLY.help}, of this platform unless it ends like cpu-aarch64; '{AUTO}' is the one that "
    "fits this machine",
)
OUTPUT = Argument(
    "--output FOLDER", "for packages, caches, logs and reports", folder, default=DEFAULT_OUTPUT
)
PROJECT = Argument(
    "--project FOLDER",
    "the folder with variants/ and recipes/ (default: the current folder if it has them, else "
    "those that come with this program)",
    folder,
)
JOBS = Argument("--jobs -j N", "how many cores to keep busy (default: all)", values.count)
TIME_LIMIT = "stop and fail one environment's tests after this long"
TIMEOUT = Argument("--test-timeout SECONDS", TIME_LIMIT, values.seconds, default=3600)
STRICT = Argument("--strict", "fail if a variant is unavailable")
FORCE = Argument("--force", "go on even if some users would lose their GPU")
DRY_RUN = Argument("--dry-run", "say what would change, and stop")
VISIBILITY = Argument(
    "--visibility WHO",
    "public or private, for new packages on an Anaconda server (default: the owner's setting)",
    choices=VISIBILITIES,
)
TORCH_INDEX = Argument("--torch-index URL", "test ROCm beside PyTorch's wheel from URL/rocmX.Y")
BUILDING = [ONLY_OR_AUTO, PROJECT, STRICT, TIMEOUT, JOBS]
PLANNING = [
    *BUILDING,
    Argument("--builder NAME", ", ".join(BUILDERS), choices=BUILDERS, default=RATTLER_BUILD),
    Argument("--all-pythons", "test each variant with every Python that it solves with, not one"),
]
TO = Argument("--to TARGET", f"the channel to publish to: {KINDS}", target, required=True)
SENDING = [TO, ONLY, VISIBILITY, FORCE, DRY_RUN]


it = Command("plan", build.run_plan, "list the variants and the builds that each needs")
it.arguments += PLANNING
it.add("--json", "print JSON instead of a table")
it.add("--github-matrix", "print a GitHub workflow's jobs, as lines for $GITHUB_OUTPUT")

it = Command("build-all", build.run_build_all, "build, test and publish variants and wheels")
it.arguments += [*PLANNING, OUTPUT, VISIBILITY, FORCE]
it.add(TO.form, f"{TO.help} (default: {CHANNEL_NAME} in the output folder)", target)
it.add("--shard I/N", "only the Ith of N parts, from 1, in its own --output", values.shard)
it.add(
    "--exchange FOLDER",
    "a folder that all shards can reach, so that each package is built once (default with "
    "--shard: ~/.cache/apex-channel/exchange)",
    folder,
)

it = Command("build-shared", build.run_build_shared, "build only what variants share")
it.arguments += [*PLANNING, OUTPUT]
it.add("--job ID", "only this job of `plan --github-matrix`")
it.add("--shard I/N", "only the Ith of N parts, instead", values.shard)

it = Command("wheels", build.run_wheels, "build, test and index a wheel for each toolkit")
it.arguments += [*BUILDING, OUTPUT, TORCH_INDEX]
it.add(
    "--torch MINOR ...",
    f"test beside this PyTorch, such as 2.11, or '{ALL}' (default: the oldest and the newest)",
    values.minor,
)
it.add(
    "--python PROGRAM",
    "the only Python to test with (default: the first python3 on PATH that is not conda's, "
    "and another for a PyTorch that has no wheel for it)",
)

it = Command("sdist", build.run_sdist, "pack the sources for pip, building nothing")
it.arguments += [PROJECT]
it.add("--to FOLDER", "where it goes", folder, default="dist")

it = Command("upload", publish.run_upload, "publish the variants and wheels that have passed")
it.arguments += SENDING
it.add("--output FOLDER ...", f"that of build-all (default: {DEFAULT_OUTPUT})", folder)

it = Command("promote", publish.run_promote, "copy tested variants and wheels to another channel")
it.arguments += SENDING
it.add("--from TARGET", "as --to, or an http(s) URL", target, dest="source", required=True)
it.add("--version VERSION", "the version to copy (default: each variant's latest)")

it = Command("attach", publish.run_attach, "attach the tested wheels to a GitHub release")
it.arguments += [OUTPUT, DRY_RUN]
it.add("--tag TAG", "the release's tag, which must be pushed", required=True)

it = Command("yank", publish.run_yank, "take packages out of the index, keeping their files")
it.arguments += [FORCE, DRY_RUN]
it.add("PACKAGE", "name-version-build, a file's name or a glob", dest="packages", nargs="+")
it.add("--channel TARGET", "a folder, s3:// or anaconda://", target, default=DEFAULT_CHANNEL)
it.add("--reason TEXT", "why, for the channel's page")
it.add("--undo", "put yanked packages back in the index")

it = Command("serve", publish.run_serve, "offer a folder channel over HTTP")
it.add("FOLDER", "the channel", folder, dest="channel", nargs="?", default=DEFAULT_CHANNEL)
it.add("--host HOST", "where to listen; 0.0.0.0 lets in anyone", default="127.0.0.1")
it.add("--port PORT", "0 takes a free one", values.port, default=8000)

it = Command("verify", verify.run_verify, "install and test what a channel offers")
it.arguments += [ONLY, TORCH_INDEX, OUTPUT, JOBS]
it.add("--channel TARGET", "the channel's folder or URL", required=True)
it.add("--python X.Y ...", "only this Python (default: each that solves)", values.python)
it.add("--require-gpu", "fail if there is no GPU, or a GPU variant's GPU tests do not run")
it.add("--test-timeout --timeout SECONDS", TIME_LIMIT, values.seconds, default=1800)
it.add("--summary FILE", "also append the Markdown summary to this file", Path)
it.add("--record", "add the results to the index.html of a folder or S3 channel")

it = Command("test-clients", verify.run_test_clients, "test clients; pytest gets other arguments")
it.arguments += [OUTPUT]
it.add("--channel FOLDER", "the channel (default: the output folder's)", folder)
it.add("--variant ID", "such as cpu-pytorch2.10 (default: the solver's choice)")
it.add("--current", "test today's releases, instead of those that have Apex built in")

it = Command("use", use.run_use, f"map the name {CHANNEL_NAME} in conda's configuration")
it.add("CHANNEL", "its folder or URL", dest="channel", nargs="?", default=DEFAULT_CHANNEL)
it.add("--condarc FILE", "the file to edit (default: $CONDARC, else ~/.condarc)", Path)

it = Command("doctor", doctor.run_doctor, "find out why apex does not work in an environment")
it.add("--prefix ENV", "a conda environment or venv (default: that of python on PATH)", Path)
it.add("--json", "print the answer as JSON")
it.add("--channel URL", "the channel to name in commands")
it.add("--timeout SECONDS", "how long PyTorch may take to load")

it = Command("clean", clean.run_clean, "free the disk space that builds have taken")
it.arguments += [OUTPUT]


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="apex-channel", description=DESCRIPTION)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        one = parsers.add_parser(name, help=command.help, allow_abbrev=name != "test-clients")
        one.set_defaults(command=command.run, jobs=resources.cores())
        for argument in command.arguments:
            one.add_argument(*argument.names, help=argument.help, **argument.settings)
    options, others = parser.parse_known_args(arguments)
    options.others = others
    return options if options.command is verify.run_test_clients else parser.parse_args(arguments)
