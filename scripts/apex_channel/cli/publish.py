"""The commands `upload`, `promote`, `attach`, `yank` and `serve`."""

import argparse
from contextlib import suppress
from dataclasses import replace
from functools import partial

from apex_channel.channel import outputs, passed_wheels
from apex_channel.channel.attach import attach
from apex_channel.channel.backends import open_channel
from apex_channel.channel.catalog import YANKED
from apex_channel.channel.channels import Channel
from apex_channel.channel.passed_wheels import offer_wheel
from apex_channel.channel.serve import ChannelServer
from apex_channel.channel.targets import VISIBILITIES, Target, parse_target
from apex_channel.channel.upload import Offer, WheelOffer, matching, promotable, upload
from apex_channel.channel.wheels import WHEELS, id_of
from apex_channel.channel.yank import yank
from apex_channel.cli.options import DEFAULT_OUTPUT, Commands, folder
from apex_channel.util.errors import InputError
from apex_channel.util.files import display
from apex_channel.util.layout import CHANNEL_NAME, Output

DEFAULT_CHANNEL = f"{DEFAULT_OUTPUT}/{CHANNEL_NAME}"
KINDS = "a folder, or a URL with s3://, anaconda://, prefix://, quetz:// or artifactory://"

_say = partial(print, flush=True)


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("upload", help="publish the variants and wheels that have passed")
    parser.add_argument(
        "--output",
        type=folder,
        action="append",
        metavar="FOLDER",
        help=f"an output folder of build-all; may be repeated (default: {DEFAULT_OUTPUT})",
    )
    _add_sending(parser)
    parser.set_defaults(command=_upload)

    parser = commands.add_parser(
        "promote", help="copy tested variants and wheels to another channel"
    )
    parser.add_argument(
        "--from",
        dest="source",
        type=target,
        required=True,
        metavar="TARGET",
        help="the channel to copy from: any kind that --to takes, or an http(s) URL",
    )
    parser.add_argument("--version", help="the version to copy (default: each variant's latest)")
    _add_sending(parser)
    parser.set_defaults(command=_promote)

    parser = commands.add_parser("attach", help="attach the tested wheels to a GitHub release")
    parser.add_argument("--tag", required=True, help="the release's tag, which must be pushed")
    parser.add_argument(
        "--output",
        type=folder,
        default=DEFAULT_OUTPUT,
        metavar="FOLDER",
        help="the output folder that holds the tested wheels (default: %(default)s)",
    )
    _add_dry_run(parser)
    parser.set_defaults(command=_attach)

    parser = commands.add_parser("yank", help="take packages out of the index, keeping their files")
    parser.add_argument(
        "packages",
        nargs="+",
        metavar="PACKAGE",
        help="a package's name-version-build, a package's or a wheel's file name, or a glob",
    )
    parser.add_argument(
        "--channel",
        type=target,
        default=DEFAULT_CHANNEL,
        metavar="TARGET",
        help="the channel: a folder, or a URL with s3:// or anaconda:// (default: %(default)s)",
    )
    parser.add_argument("--reason", default="", metavar="TEXT", help="why, for the channel's page")
    parser.add_argument("--undo", action="store_true", help="put yanked packages back in the index")
    _add_force(parser)
    _add_dry_run(parser)
    parser.set_defaults(command=_yank)

    parser = commands.add_parser("serve", help="offer a folder channel over HTTP")
    parser.add_argument(
        "channel",
        nargs="?",
        type=folder,
        default=DEFAULT_CHANNEL,
        help="the channel's folder (default: %(default)s)",
    )
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on; 0.0.0.0 lets in anyone (default: %(default)s)",
    )
    parser.add_argument(
        "--port",
        type=_port,
        default=8000,
        help="the port to listen on; 0 takes a free one (default: %(default)s)",
    )
    parser.set_defaults(command=_serve)


def target(text: str) -> Target:
    try:
        return parse_target(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def require_apart(channel: Target, output: Output) -> None:
    """A channel must neither expose an output folder, nor be emptied with it."""
    if channel.folder is None:
        return
    if output.root.is_relative_to(channel.folder):
        raise InputError(f"the channel would hold the output folder. Try --to {output.channel}")
    if any(
        channel.folder.is_relative_to(one) for one in (*output.disposable, output.root / WHEELS)
    ):
        raise InputError(f"the channel would lie among temporary files. Try --to {output.channel}")


def add_publishing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--visibility",
        choices=VISIBILITIES,
        help="who may see new packages on an Anaconda server (default: the owner's setting)",
    )
    _add_force(parser)


def destination(channel: Target, visibility: str | None) -> Target:
    if visibility and channel.kind != "anaconda":
        raise InputError(
            f"--visibility is only for anaconda://. Leave it out, and set who may read "
            f"{channel.name} in its own settings."
        )
    return replace(channel, visibility=visibility)


def _add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--force", action="store_true", help="go on even if some users would lose their GPU"
    )


def _add_sending(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--to",
        type=target,
        required=True,
        metavar="TARGET",
        help=f"the channel to publish to: {KINDS}",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="GLOB",
        help="only the variants and wheels whose id or toolkit matches; may be repeated",
    )
    add_publishing(parser)
    _add_dry_run(parser)


def _add_dry_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="say what would change, and stop")


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError("expected a whole number from 0 to 65535")
    return int(text)


def _upload(options: argparse.Namespace) -> int:
    found, wheels = [], []
    for root in dict.fromkeys(options.output or [folder(DEFAULT_OUTPUT)]):
        if not root.is_dir():
            raise InputError(f"there is no {display(root)}. Check --output, or run build-all.")
        require_apart(options.to, output := Output(root))
        entries, records = outputs.tested_entries(output), passed_wheels.recorded(root / WHEELS)
        if not entries and not records:
            _say(f"{display(root)} holds no tested variant")
        found += [(output, entry) for entry in entries]
        wheels += [(root / WHEELS, file, wheel) for file, wheel in records.items()]
    if not found and not wheels:
        raise InputError("there is nothing to upload. Run build-all, or check --output.")
    known = [entry["id"] for _, entry in found] + [id_of(file) for _, file, _ in wheels]
    ids = matching(known, options.only)
    offers = [outputs.offer(output, entry) for output, entry in found if entry["id"] in ids]
    wheel_offers = [offer_wheel(at, file, one) for at, file, one in wheels if id_of(file) in ids]
    return _send(offers, wheel_offers, _open(options), options)


def _promote(options: argparse.Namespace) -> int:
    if options.source.url == options.to.url:
        raise InputError("--from and --to are the same channel. Name another for one of them.")
    source, channel = open_channel(options.source), _open(options)
    return _send(*promotable(source, options.only, options.version, _say), channel, options)


def _open(options: argparse.Namespace) -> Channel:
    return open_channel(destination(options.to, options.visibility))


def _send(
    offers: list[Offer], wheels: list[WheelOffer], channel: Channel, options: argparse.Namespace
) -> int:
    channel.check()
    receipt = upload(offers, channel, _say, options.dry_run, wheels, options.force)
    ids = [*(entry["id"] for entry in receipt.published), *map(id_of, receipt.wheels)]
    variants = ", ".join(dict.fromkeys(ids)) or "nothing"
    verb = "Would publish" if options.dry_run else "Published"
    _say(f"{verb} to {channel.name}: {variants}. New packages: {len(receipt.sent)}.")
    return 0


def _attach(options: argparse.Namespace) -> int:
    attach(options.output / WHEELS, options.tag, _say, options.dry_run)
    return 0


def _yank(options: argparse.Namespace) -> int:
    channel = open_channel(options.channel)
    before, after, moved = yank(
        channel, options.packages, options.undo, options.reason, options.dry_run, options.force
    )
    for file in sorted(before.keys() - after.keys()):
        _say(f"{'would restore' if options.dry_run else 'restored'} {file}")
    for file, state in sorted(after.items() - before.items()):
        why = "" if state == YANKED else ", which needs a yanked package"
        _say(f"{'would yank' if options.dry_run else 'yanked'} {file}{why}")
    for move in moved:
        _say(str(move))
    if before == after:
        _say("None of those is yanked." if options.undo else "Those are yanked already.")
    return 0


def _serve(options: argparse.Namespace) -> int:
    with ChannelServer(options.channel, options.host, options.port) as server:
        _say(f"Serving {server.channel.name} at {server.url}")
        with suppress(KeyboardInterrupt):  # The one way to stop it, so it is no failure.
            server.serve_forever()
    return 0
