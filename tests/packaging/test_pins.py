"""Which build conda, mamba and pixi install, given the pins of the real recipes.

The packages are empty, so nothing is compiled or downloaded. Those of the upstream channel have
the builds, numbers and pins that conda-forge gives its own.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from bare_channels import update_indexes
from stand_ins import EARLIER, LATER, add_package, add_rendered, render_recipes

PYTORCH = {
    "cpu": ["2.5", "2.7", "2.9", "2.10", "2.13"],
    "cuda118": ["2.5"],
    "cuda120": ["2.5"],
    "cuda126": ["2.5", "2.7"],
    "cuda129": ["2.7", "2.9", "2.10", "2.13"],
    "cuda130": ["2.10", "2.13"],
    "rocm63": ["2.7", "2.9"],
    "rocm7": ["2.10"],
}


def add_upstream(channel):
    plain = {"python": "3.11.9", "nvidia-apex": "25.4"}
    for name, version in plain.items():
        add_package(channel, name, version)
    add_package(channel, "cudatoolkit", "11.8.0", constrains=["cuda-version >=11.8,<12"])
    for cuda in ("11.8", "12.0", "12.1", "12.4", "12.6", "12.9", "13.0"):
        limits = [f"__cuda >={cuda[:2]}", f"cudatoolkit {cuda}.*"]
        add_package(channel, "cuda-version", cuda, constrains=limits)
    for toolkit, minors in PYTORCH.items():
        depends = ["python"]
        if toolkit.startswith("cuda"):
            major = int(toolkit[4:6])
            depends += ["__cuda", f"cuda-version >={major}.{toolkit[6:]},<{major + 1}"]
            depends += ["cudatoolkit >=11.8,<12"] * (major == 11)
        number = 100 if toolkit == "cpu" else 300
        for minor in minors if not toolkit.startswith("rocm") else ():
            add_package(channel, "pytorch", f"{minor}.0", f"{toolkit}_{number}", number, depends)


def add_own(channel):
    """Adds each variant twice, as if a source had changed. The later digest sorts first."""
    rendered = render_recipes(lambda v: v.pytorch in PYTORCH.get(v.toolkit, ()))
    for digest, at in (("old", EARLIER), ("new", LATER)):
        add_rendered(channel, rendered, digest, at)


@pytest.fixture(scope="module")
def channels(tmp_path_factory):
    own, upstream = tmp_path_factory.mktemp("own"), tmp_path_factory.mktemp("upstream")
    add_own(own)
    add_upstream(upstream)
    for channel in (own, upstream):
        update_indexes(channel)
    return [own.as_uri(), upstream.as_uri()]


class Client:
    """One environment, on a machine with the given driver."""

    def __init__(self, name, channels, folder, env, driver):
        self.name, self.folder = name, folder
        self.env = env | {"CONDA_OVERRIDE_CUDA": driver or "", "CONDA_PKGS_DIRS": f"{folder}/pkgs"}
        self.prefix = folder / ".pixi/envs/default"
        self.options = ["--yes", "--prefix", self.prefix, "--override-channels"]
        self.options += [f"--channel={channel}" for channel in channels]
        # With pip installed, mamba would run the empty python.
        Path(env["HOME"], ".condarc").write_text("add_pip_as_python_dependency: false\n")
        if name == "pixi":
            (folder / "pixi.toml").write_text(
                f'[workspace]\nchannels = {json.dumps(channels)}\nplatforms = ["linux-64"]\n'
                + (f'[system-requirements]\ncuda = "{driver}"\n' if driver else "")
            )

    def attempt(self, *specs):
        if self.name == "pixi":
            command = [os.environ.get("PIXI_EXE") or shutil.which("pixi"), "add", *specs]
        else:
            verb = "install" if self.prefix.exists() else "create"
            command = [self.name, verb, *self.options, *specs]
        return subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True
        )

    def install(self, *specs):
        """Returns `version build` of everything that is installed afterwards."""
        result = self.attempt(*specs)
        assert result.returncode == 0, result.stdout + result.stderr
        files = (file.stem.rsplit("-", 2) for file in self.prefix.glob("conda-meta/*.json"))
        return {name: f"{version} {build}" for name, version, build in files}


@pytest.fixture(params=["conda", "mamba", "pixi"])
def client(request, channels, tmp_path, new_user):
    return lambda driver: Client(request.param, channels, tmp_path, new_user, driver)


def assert_variant(installed, toolkit, minor):
    assert installed["pytorch"].startswith(f"{minor}.0 {toolkit}_")
    assert f" {toolkit}_pytorch{minor.replace('.', '')}_hnew_" in installed["apex-pytorch"]
    assert f" {toolkit}_hnew_" in installed["apex"]
    assert (toolkit == "cpu") == ("libapex" not in installed)
    assert not installed.keys() & {"apex-rocm", "apex-fused-adam-cuda"}


@pytest.mark.parametrize(
    ("driver", "specs", "toolkit", "minor"),
    [
        (None, [], "cpu", "2.13"),
        ("11.8", [], "cpu", "2.13"),
        ("12.4", [], "cuda129", "2.13"),
        ("13.0", [], "cuda129", "2.13"),  # Its GPU may be a V100, for which CUDA 13 has no code.
        ("13.0", ["cuda-version=13.0"], "cuda130", "2.13"),
        ("12.4", ["cuda-version=12.4"], "cuda120", "2.5"),
        ("12.4", ["cudatoolkit=11.8"], "cuda118", "2.5"),
        ("12.4", ["pytorch=2.5"], "cuda126", "2.5"),
    ],
)
def test_the_latest_pair_that_fits_is_chosen(client, driver, specs, toolkit, minor):
    assert_variant(client(driver).install("apex-pytorch", *specs), toolkit, minor)


@pytest.mark.parametrize(
    ("specs", "toolkit"),
    [(["apex=*=cpu*"], "cpu"), (["apex", "cudatoolkit=11.8"], "cuda129")],
    ids=str,
)
def test_apex_brings_no_pytorch(client, specs, toolkit):
    installed = client("12.4").install(*specs)
    assert f" {toolkit}_hnew_" in installed["apex"]
    assert (toolkit == "cpu") == ("libapex" not in installed)
    assert not installed.keys() & {"pytorch", "apex-pytorch", "apex-rocm", "apex-fused-adam-cuda"}


@pytest.mark.parametrize(
    "specs",
    [["apex-pytorch * cpu*", "pytorch * cuda*"], ["apex", "nvidia-apex"], ["apex", "apex-rocm"]],
    ids=" + ".join,
)
def test_packages_that_do_not_belong_together_are_refused(client, specs):
    environment = client("13.0")
    result = environment.attempt(*specs)
    assert result.returncode != 0
    assert specs[1].split()[0] in result.stdout + result.stderr
    assert not list(environment.prefix.glob("conda-meta/*.json"))


@pytest.mark.parametrize(
    ("spec", "toolkit"), [("apex-rocm", "rocm7"), ("apex-rocm=*=*_pytorch28_*", "rocm63")]
)
def test_apex_rocm_brings_only_python_and_its_libraries(client, spec, toolkit):
    installed = client(None).install(spec)
    assert f" {toolkit}_hnew_" in installed["apex-rocm"]
    assert installed.keys() == {"apex-rocm", "libapex", "libapex-cpu", "python"}


@pytest.mark.parametrize("name", ["apex", "apex-rocm"])
def test_one_build_of_the_add_on_goes_with_either_package(client, name):
    installed = client(None).install(name, "apex-fused-adam-cuda")
    assert installed["apex-fused-adam-cuda"].endswith(" py_hnew_0")
    assert installed.keys() & {"apex", "apex-rocm"} == {name}
