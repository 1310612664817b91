"""The command `sdist`."""

import argparse

from apex_channel.build.sdist import write_sdist
from apex_channel.cli.options import Commands, folder
from apex_channel.util.files import display
from apex_channel.util.layout import find_project


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("sdist", help="pack the sources for pip, building nothing")
    parser.add_argument("--project", type=folder, metavar="FOLDER", help="as for build-all")
    parser.add_argument(
        "--to", type=folder, default="dist", metavar="FOLDER", help="(default: %(default)s)"
    )
    parser.set_defaults(command=_sdist)


def _sdist(options: argparse.Namespace) -> int:
    print(display(write_sdist(find_project(options.project), options.to)))
    return 0
