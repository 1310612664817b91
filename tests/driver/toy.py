"""A project with the shape of the real one, whose packages build in a moment.

`kernel` is built once per GPU toolkit, `glue` once per PyTorch minor, and `app` once per
variant. Each package installs a file that holds the output of its source/<name>/make.sh.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from apex_channel.util.layout import Project

CHECKOUT = Path(__file__).resolve().parents[2]
DRIVER = [sys.executable, "-m", "apex_channel"]
# One package cache for all toys, so that each does not download the channel's index again.
SHARED_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rattler", "cache")
DRIVER_ENVIRONMENT = {
    "RATTLER_CACHE_DIR": str(SHARED_CACHE),
    **os.environ,
    "PYTHONPATH": str(CHECKOUT / "scripts"),
}
CPU, GPU = "cpu-pytorch2.10", "cuda129-pytorch2.10"

RECIPE = """\
package: {name: NAME, version: "1.0"}
source: [{path: ../../source/NAME}]
build:
  string: TAG_h${{ env.get("DIGEST") }}
  script:
    - mkdir -p $PREFIX/share
    - bash make.sh ${{ SUBJECT }} > $PREFIX/share/NAME.txt
"""
KERNEL = """\
  skip: toolkit == "cpu"
requirements:
  run: [__cuda >=12]
"""
APP = """\
  noarch: generic
requirements:
  run:
    - glue ==1.0 *_h${{ env.get("DIGEST_GLUE") }}
    - if: toolkit != "cpu"
      then: kernel ==1.0 *_h${{ env.get("DIGEST_KERNEL") }}
tests:
  - script:
      - bash $PREFIX/share/app.txt
"""
ADD_ON = """\
  noarch: generic
requirements:
  run_constraints: [app ==1.0]
tests:
  - script:
      - cat $PREFIX/share/extra.txt $PREFIX/share/glue.txt
"""
PASSING_TEST = 'test "$(cat "$PREFIX/share/glue.txt")" = "glue for 2.10"'


@dataclass(frozen=True)
class Toy:
    root: Path

    @staticmethod
    def create(root: Path) -> "Toy":
        toy = Toy(root)
        toy.write("variants/cpu.yaml", "toolkit: [cpu]\npytorch: [2.10]\n")
        toy.write(
            "variants/cuda129.yaml",
            "toolkit: [cuda129]\npytorch: [2.10]\ncuda_compiler_version: [12.9]\n",
        )
        toy.add_recipe("kernel", "toolkit", KERNEL)
        toy.add_recipe("glue", "pytorch", "")
        toy.add_recipe("app", "toolkit ~ '_' ~ pytorch", APP)
        toy.set_test(PASSING_TEST)
        return toy

    @property
    def project(self) -> Project:
        return Project(self.root)

    @property
    def output(self) -> Path:
        return self.root / "output"

    def write(self, name: str, text: str) -> None:
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text, encoding="utf-8")

    def edit(self, name: str, old: str, new: str) -> None:
        text = (self.root / name).read_text(encoding="utf-8")
        assert old in text
        self.write(name, text.replace(old, new))

    def add_recipe(self, name: str, subject: str, rest: str) -> None:
        text = RECIPE.replace("DIGEST", f"DIGEST_{name.upper()}").replace("NAME", name)
        text = text.replace("TAG", "${{ SUBJECT }}").replace("SUBJECT", subject)
        self.write(f"recipes/{name}/recipe.yaml", text + rest)
        self.set_build(name, f'echo "{name} for $1"')

    def add_add_on(self) -> None:
        """`extra`, which nothing requires, and whose one build goes with every variant."""
        self.add_recipe("extra", "'all'", ADD_ON)

    def set_build(self, name: str, script: str) -> None:
        self.write(f"source/{name}/make.sh", script + "\n")

    def set_test(self, script: str) -> None:
        """The script that `app` ships as its test."""
        self.write("source/app/test.sh", script + "\n")
        self.set_build("app", "cat test.sh")

    def start(self, *arguments: str, **env: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [*DRIVER, *arguments],
            cwd=self.root,
            env=DRIVER_ENVIRONMENT | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )

    def run(self, *arguments: str, status: int = 0, **env: str) -> str:
        """Runs the driver and checks its status. Returns its output, or its error if it has one."""
        process = self.start(*arguments, **env)
        out, err = process.communicate()
        assert process.returncode == status, out + err
        assert "Traceback" not in err
        return err if err.startswith("error:") else out

    def plan(self, *arguments: str, **env: str) -> dict[str, Any]:
        entries = json.loads(self.run("plan", "--json", *arguments, **env))
        return {entry["id"]: entry for entry in entries}

    def report(self) -> dict[str, Any]:
        report = json.loads((self.output / "report.json").read_text())
        assert report["format"] == 1
        return {entry["id"]: entry for entry in report["variants"]}

    def results(self) -> dict[str, str]:
        return {name: entry["result"] for name, entry in self.report().items()}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def indexed(channel: Path) -> dict[str, Any]:
    """The records in a channel's indexes, by the package's path."""
    return {
        f"{index.parent.name}/{name}": record
        for index in channel.glob("*/repodata.json")
        for name, record in json.loads(index.read_text())["packages.conda"].items()
    }
