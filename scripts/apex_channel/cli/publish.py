"""The commands `upload`, `promote`, `attach`, `yank` and `serve`."""

import argparse
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from apex_channel.channel import outputs, passed_wheels
from apex_channel.channel.attach import attach
from apex_channel.channel.backends import open_channel
from apex_channel.channel.catalog import YANKED
from apex_channel.channel.channels import Channel
from apex_channel.channel.only import matching
from apex_channel.channel.passed_wheels import offer_wheel
from apex_channel.channel.serve import ChannelServer
from apex_channel.channel.targets import Target
from apex_channel.channel.upload import Offer, WheelOffer, promotable, upload
from apex_channel.channel.wheels import WHEELS, id_of
from apex_channel.channel.yank import yank
from apex_channel.util.errors import InputError
from apex_channel.util.files import display
from apex_channel.util.layout import DEFAULT_OUTPUT, Output

_say = partial(print, flush=True)


def require_apart(channel: Target, output: Output) -> None:
    """A channel must neither expose an output folder, nor be emptied with it."""
    if channel.folder is None:
        return
    if output.root.is_relative_to(channel.folder):
        raise InputError(f"the channel would hold the output folder. Try --to {output.channel}")
    temporary = *output.disposable, output.root / WHEELS
    if any(map(channel.folder.is_relative_to, temporary)):
        raise InputError(f"the channel would lie among temporary files. Try --to {output.channel}")


def destination(channel: Target, visibility: str | None) -> Target:
    if visibility and channel.kind != "anaconda":
        raise InputError(
            f"--visibility is only for anaconda://. Leave it out, and set who may read "
            f"{channel.name} in its own settings."
        )
    return replace(channel, visibility=visibility)


def run_upload(options: argparse.Namespace) -> int:
    found, wheels = [], []
    for root in dict.fromkeys(options.output or [Path(DEFAULT_OUTPUT).resolve()]):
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


def run_promote(options: argparse.Namespace) -> int:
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


def run_attach(options: argparse.Namespace) -> int:
    attach(options.output / WHEELS, options.tag, _say, options.dry_run)
    return 0


def run_yank(options: argparse.Namespace) -> int:
    how = options.undo, options.reason or "", options.dry_run, options.force
    before, after, moved = yank(open_channel(options.channel), options.packages, *how)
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


def run_serve(options: argparse.Namespace) -> int:
    with ChannelServer(options.channel, options.host, options.port) as server:
        _say(f"Serving {server.channel.name} at {server.url}")
        with suppress(KeyboardInterrupt):  # The one way to stop it, so it is no failure.
            server.serve_forever()
    return 0
