"""Usage: python launcher.py PACKAGE_CACHE PROGRAM [ARGUMENT]...

Runs conda-build or boa, in the Python of its own environment, with two changes for which
neither has an option:
- $CONDARC is the only configuration file. conda merges lists from every file that it finds, so
  the channels of the user and of /etc could not otherwise be kept out.
- Builds take turns at filling the package cache, where two would delete each other's half
  unpacked packages. They compile side by side.
"""

import fcntl
import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def main(cache: Path, command: list[str]) -> None:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    constants: Any = import_module("conda.base.constants")
    constants.SEARCH_PATH = ("$CONDARC",)
    import_module("conda.base.context").reset_context()

    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "turn.lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("Waiting for another build to finish installing its environments")
            fcntl.flock(lock, fcntl.LOCK_EX)

        build: Any = import_module("conda_build.build")
        write_build_scripts = build.write_build_scripts

        # It is called once the environments are whole, just before the recipe's script runs.
        def end_turn(*arguments: Any, **options: Any) -> Any:
            fcntl.flock(lock, fcntl.LOCK_UN)
            return write_build_scripts(*arguments, **options)

        build.write_build_scripts = end_turn
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
