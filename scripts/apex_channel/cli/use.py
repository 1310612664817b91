"""The command `use`."""

import argparse
import shlex
from pathlib import Path

from apex_channel.net import condarc
from apex_channel.util.layout import CHANNEL_NAME


def run_use(options: argparse.Namespace) -> int:
    url = condarc.channel_url(options.channel)
    path = options.condarc or condarc.default_condarc()
    verb = "now maps" if condarc.map_channel(path, url) else "already maps"
    print(f"{path} {verb} {CHANNEL_NAME} to {url}")
    if not condarc.is_read_by_clients(path):  # It may be the target of a link that they do read.
        print(f"Mind the file's name: {condarc.NAMES_THAT_WORK}.")
    if "://" not in options.channel and not Path(options.channel, "noarch").expanduser().is_dir():
        print("Nothing is published there yet: build-all does that.")
    print(f"conda, mamba and micromamba take:  -c {CHANNEL_NAME}")
    print(f"pixi needs the URL:  pixi workspace channel add {shlex.quote(url)}")
    return 0
