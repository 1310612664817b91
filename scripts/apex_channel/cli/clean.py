"""The command `clean`, which frees the disk space that runs have taken."""

import argparse
import shutil
from contextlib import nullcontext
from pathlib import Path

from apex_channel.plan.recipes import DIGEST_LENGTH
from apex_channel.util.errors import InputError
from apex_channel.util.files import disk_usage, display, locked
from apex_channel.util.layout import Output, exchange_folder, memo_folder
from apex_channel.util.resources import GB


def run_clean(options: argparse.Namespace) -> int:
    freed = _clean(Output(options.output))
    print(f"Freed {freed / GB:.1f} GB. Channels, wheels, logs and reports are kept.")
    return 0


def _clean(output: Output) -> int:
    """Returns the bytes freed. What is published, logs, reports and records of passes stay."""
    if not output.root.exists():
        return _remove([memo_folder(), exchange_folder()])
    if not output.is_used:
        raise InputError(
            f"build-all has not used {display(output.root)}, so nothing was removed. "
            "Give --output the folder that build-all was given."
        )
    # In the order in which test-clients takes the locks. A folder that has none is not its.
    has_clients = (output.clients / ".lock").exists()
    with locked(output.clients) if has_clients else nullcontext(), locked(output.root):
        built = output.packages.glob("[0-9a-f]" * DIGEST_LENGTH)
        caches = [one for one in output.caches if has_clients or one != output.clients]
        return _remove([output.work, *built, *caches, memo_folder(), exchange_folder()])


def _remove(folders: list[Path]) -> int:
    freed = 0
    for folder in folders:
        if folder.is_dir() and not folder.is_symlink():
            freed += disk_usage(folder)
            shutil.rmtree(folder)
    return freed
