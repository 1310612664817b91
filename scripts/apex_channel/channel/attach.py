"""Attaches the tested wheels, the sdist and their indexes to a GitHub release, through gh."""

import json
import shutil
from pathlib import Path
from typing import Any

from apex_channel.channel import passed_wheels, simple
from apex_channel.channel.channels import Note
from apex_channel.channel.upload import stage
from apex_channel.channel.wheels import toolkit_of
from apex_channel.net.credentials import quoted
from apex_channel.util.errors import InputError, PublishError
from apex_channel.util.files import display, scratch_folder, sha256
from apex_channel.util.processes import ask


def attach(folder: Path, tag: str, note: Note, dry_run: bool) -> None:
    """Replaces nothing, so running it again completes an interrupted call."""
    if not tag or tag.startswith("-"):
        raise InputError(f'"{tag}" is not a tag. Give --tag one such as v0.2.0.')
    if not (records := passed_wheels.recorded(folder)):
        raise InputError(
            f"{display(folder)} holds no tested wheel. Run build-all, or check --output."
        )
    if not shutil.which("gh"):
        raise InputError("attach needs GitHub's program gh. Install it: pixi global install gh")
    offers = [passed_wheels.offer_wheel(folder, file, wheel) for file, wheel in records.items()]
    hashes = {file: wheel["sha256"] for file, wheel in records.items()}
    with scratch_folder() as scratch:
        paths = [one.path for one in stage(hashes, [], offers, scratch).values()]
        # A release has no folders, so each toolkit's index is one page, for --find-links.
        for toolkit in sorted(set(map(toolkit_of, records)) - {""}):
            own = {one.file: one.wheel for one in offers if toolkit_of(one.file) == toolkit}
            paths.append(page := scratch / f"index-{toolkit}.html")
            page.write_bytes(simple.links(own, ""))
        release = _release(tag)
        assets = {one["name"]: one for one in release["assets"]} if release else {}
        # An upload that broke off leaves an asset in another state, with no contents.
        whole = {name for name, one in assets.items() if one.get("state", "uploaded") == "uploaded"}
        for path in paths:
            if path.name in whole and _digest(tag, assets[path.name]) != sha256(path):
                raise PublishError(
                    f"the release {tag} has {path.name} with other contents, and it is never "
                    "overwritten. Release a new version."
                )
        # Where releases are immutable, only a draft takes assets.
        if release is None and not dry_run:
            _gh("create", tag, "--draft", "--verify-tag", "--generate-notes")
        for path in paths:
            if path.name in whole:
                note(f"skip {path.name}: it is there already")
            elif dry_run:
                note(f"would attach {path.name}")
            else:
                _gh("upload", tag, str(path), *(["--clobber"] if path.name in assets else []))
                note(f"attached {path.name}")
        if release is None or release["isDraft"]:
            if not dry_run:
                _gh("edit", tag, "--draft=false")
            note(f"{'would publish' if dry_run else 'published'} the release {tag}")


def _release(tag: str) -> dict[str, Any] | None:
    try:
        return json.loads(_gh("view", tag, "--json", "assets,isDraft"))
    except PublishError as error:
        if "release not found" in str(error):
            return None
        raise


def _digest(tag: str, asset: dict[str, Any]) -> str:
    """GitHub has none for an older asset, and an older gh shows none."""
    if (digest := asset.get("digest") or "").startswith("sha256:"):
        return digest.removeprefix("sha256:")
    with scratch_folder() as scratch:
        _gh("download", tag, "--pattern", asset["name"], "--output", str(scratch / "asset"))
        return sha256(scratch / "asset")


def _gh(*arguments: str) -> str:
    done = ask(["gh", "release", *arguments])
    if done.returncode and "immutable release" in done.stderr.lower():
        raise PublishError(
            f"the release {arguments[1]} is published and immutable, so it takes no more files. "
            "Release a new version, and leave it to attach to create and publish the release."
        )
    if done.returncode:
        raise PublishError(
            f"gh release {arguments[0]} failed: {quoted([done.stderr])}\nCheck that the tag is "
            "pushed, and that GH_TOKEN may write the repository's contents. Then run again."
        )
    return done.stdout
