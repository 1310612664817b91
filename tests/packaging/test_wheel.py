"""The driver as pip installs it, away from the checkout."""

import json
import sys
from pathlib import Path

import pytest

import apex_channel
from building import toy_in_both_forms
from toy import CHECKOUT, CPU, GPU, Toy

# Between them they use every recipe.
VARIANTS = ["--only", GPU, "--only", "rocm63-pytorch2.8"]


@pytest.fixture
def command(run, new_user, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", *tmp_path.glob("*.whl"), env=new_user)
    return tmp_path / "venv/bin/apex-channel"


def test_the_wheel_carries_the_project_and_fetches_its_builder(
    run, command, bare_machine, tmp_path
):
    env = bare_machine("cat")
    assert run(command, "--version", env=env) == f"apex-channel {apex_channel.__version__}\n"

    # A file name holds the digest of the build's inputs, so equal plans prove that every
    # recipe and source is in the wheel, byte for byte.
    empty = tmp_path / "empty"
    empty.mkdir()
    plan = json.loads(run(command, "plan", "--json", *VARIANTS, env=env, cwd=empty))
    assert {entry["id"]: entry for entry in plan} == Toy(CHECKOUT).plan(*VARIANTS)
    assert list(Path(env["HOME"]).glob(".local/share/apex-channel/*/bin/rattler-build"))

    toy = Toy.create(tmp_path / "toy")
    run(command, "build-all", "--only", CPU, env=env, cwd=toy.root)
    assert toy.results() == {CPU: "published"}


@pytest.mark.slow
@pytest.mark.parametrize("builder", ["conda-build", "boa"])
def test_the_other_builders_are_fetched_without_pixi(run, command, new_user, tmp_path, builder):
    env = new_user | {"PATH": "/usr/bin:/bin"}
    toy = toy_in_both_forms(tmp_path / "toy")
    run(command, "build-all", "--builder", builder, "--only", CPU, env=env, cwd=toy.root)
    assert toy.results() == {CPU: "published"}
    assert list(Path(env["HOME"]).glob(f".local/share/apex-channel/{builder}-*/bin/conda-build"))


@pytest.mark.slow
def test_installed_from_a_git_url_it_builds_apex(run, new_user, tmp_path):
    """From the last commit, which leaves out edits that are not committed."""
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", f"git+{CHECKOUT.as_uri()}", env=new_user)
    (user := Toy(tmp_path / "empty")).root.mkdir()
    env = new_user | {"PATH": "/usr/bin:/bin"}
    run(tmp_path / "venv/bin/apex-channel", "build-all", "--only", CPU, env=env, cwd=user.root)
    assert user.results() == {CPU: "published"}
    assert list(user.output.glob("apex-channel/wheels/cpu/apex-*.whl"))
