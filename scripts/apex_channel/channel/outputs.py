"""Finds the tested variants in an output folder, and holds their files to their records."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from apex_channel.channel import catalog
from apex_channel.channel.packages import name_parts
from apex_channel.channel.upload import Offer
from apex_channel.util.errors import InputError, PublishError
from apex_channel.util.files import display, sha256, write_json
from apex_channel.util.junit import Tally
from apex_channel.util.layout import Output

PASSED = ("published", "publish failed")  # Of the results in a report.


def record_path(output: Output, variant: str) -> Path:
    return output.passes / "variants" / f"{variant}.json"


def write_record(output: Output, entry: catalog.Entry) -> None:
    write_json(record_path(output, entry["id"]), {"format": catalog.FORMAT, **entry})


def tested_entries(output: Output) -> list[catalog.Entry]:
    """Each variant whose latest run there passed."""
    entries = {entry["id"]: entry for entry in _reported(output)}
    for path in sorted(record_path(output, "").parent.glob("[!.]*.json")):
        content: Any = catalog.load_document(path.read_bytes(), display(path))
        content.pop("format", None)
        if not catalog.is_entry(content) or not all(trial["passed"] for trial in content["trials"]):
            raise InputError(f"{display(path)} is damaged. Run build-all there again.")
        entries[content["id"]] = content
    return list(entries.values())


def offer(output: Output, entry: catalog.Entry) -> Offer:
    """Raises unless every package has the bytes that were tested."""
    paths = {file: _locate(output, file, sha) for file, sha in entry["packages"].items()}
    # The store's folders are named by digest, which covers all inputs of a build.
    by_inputs = {f for f, path in paths.items() if path.parts[-3] in name_parts(f)[2]}
    origin = display(output.root)
    return Offer(entry, origin, lambda file, to: shutil.copyfile(paths[file], to), by_inputs)


def _locate(output: Output, file: str, sha: str) -> Path:
    """In the store, or after `clean` in the output folder's own channel."""
    copies = sorted(output.packages.glob(f"*/{file}")) or list(output.channel.glob(file))
    if not copies:
        raise PublishError(
            f"{display(output.packages)} lacks {file}, which was tested. Copy packages/ along "
            "with passed/, or run build-all there again."
        )
    for path in copies:
        if sha256(path) == sha:
            return path
    raise PublishError(
        f"{display(copies[0])} is not the file that was tested: it is truncated or altered, and "
        "nothing was published. Copy it again, or delete it and run build-all."
    )


def _reported(output: Output) -> Iterator[catalog.Entry]:
    """Drivers that wrote no records of variants left only the report of their last run."""
    if record_path(output, "").parent.is_dir() or not output.report.is_file():
        return
    date = catalog.timestamp(output.report.stat().st_mtime)
    try:
        for one in json.loads(output.report.read_bytes())["variants"]:
            if one["result"] not in PASSED:
                continue
            trials = [
                catalog.make_trial("build-all", check["python"], None, date, Tally.of(check), True)
                for check in one["checks"]
            ]
            hashes = {package["file"]: package["sha256"] for package in one["packages"]}
            if not catalog.is_entry(entry := catalog.make_entry(one["id"], hashes, trials)):
                raise ValueError
            yield entry
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{display(output.report)} is damaged. Run build-all again.") from None
