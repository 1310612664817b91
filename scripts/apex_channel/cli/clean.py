"""The command `clean`."""

import argparse

from apex_channel.build.clean import clean
from apex_channel.cli.options import Commands, add_output
from apex_channel.util import resources
from apex_channel.util.layout import Output


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("clean", help="free the disk space that builds have taken")
    add_output(parser)
    parser.set_defaults(command=_clean)


def _clean(options: argparse.Namespace) -> int:
    freed = clean(Output(options.output))
    print(f"Freed {freed / resources.GB:.1f} GB. Channels, wheels, logs and reports are kept.")
    return 0
