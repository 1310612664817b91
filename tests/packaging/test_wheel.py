"""The driver as pip installs it, away from the checkout."""

import json
import sys
from pathlib import Path

import apex_channel
from toy import CHECKOUT, CPU, Toy


def test_the_wheel_carries_the_project_and_fetches_its_builder(run, bare_machine, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    env = bare_machine("cat")
    run(tmp_path / "venv/bin/pip", "install", *tmp_path.glob("*.whl"), env=env)
    command = tmp_path / "venv/bin/apex-channel"
    assert run(command, "--version", env=env) == f"apex-channel {apex_channel.__version__}\n"

    # A file name holds the digest of the build's inputs, so equal plans prove that every
    # recipe and source is in the wheel, byte for byte.
    empty = tmp_path / "empty"
    empty.mkdir()
    plan = json.loads(run(command, "plan", "--json", env=env, cwd=empty))
    assert {entry["id"]: entry for entry in plan} == Toy(CHECKOUT).plan()
    assert list(Path(env["HOME"]).glob(".local/share/apex-channel/*/bin/rattler-build"))

    toy = Toy.create(tmp_path / "toy")
    run(command, "build-all", "--only", CPU, env=env, cwd=toy.root)
    assert toy.results() == {CPU: "published"}
