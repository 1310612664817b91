import os
import shutil
import subprocess

import pytest

from publishing import bucket, driver, in_folder, minio, place, stranger, upload

__all__ = ["bucket", "driver", "in_folder", "minio", "place", "stranger", "upload"]

from loopback import write_channel
from toy import CHECKOUT, CPU, DRIVER_ENVIRONMENT, Toy


@pytest.fixture(scope="session")
def cpu_variant(tmp_path_factory):
    """An empty folder in which build-all has made the real CPU variant."""
    user = Toy(tmp_path_factory.mktemp("a user"))
    user.run("build-all", "--project", str(CHECKOUT), "--only", CPU)
    yield user
    shutil.rmtree(user.root / "pkgs", ignore_errors=True)


@pytest.fixture
def run():
    """Runs a command that must end with `status`, and returns what it printed."""

    def run(*command, status=0, **options):
        result = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout if status == 0 else result.stdout + result.stderr

    return run


@pytest.fixture
def new_user(tmp_path):
    """The variables of a user with an empty home and no active environment."""
    activation = ("CONDA", "MAMBA", "PIXI", "PYTHON", "XDG")
    env = {name: value for name, value in os.environ.items() if not name.startswith(activation)}
    if "SSL_CERT_FILE" in env:  # mamba alone does not read that variable.
        env["MAMBA_SSL_VERIFY"] = env["SSL_CERT_FILE"]
    (tmp_path / "home").mkdir()
    return env | {"HOME": str(tmp_path / "home")}


@pytest.fixture
def bare_machine(new_user, tmp_path):
    """Makes the variables of a new user whose PATH has only the shell's tools and `programs`."""

    def make(*programs):
        folder = tmp_path / "bin"
        folder.mkdir()
        for tool in ("bash", "cp", "dirname", "mkdir", "mktemp", "mv", "realpath", "rm", "uname"):
            (folder / tool).symlink_to(shutil.which(tool))
        for program in programs:
            (folder / program).symlink_to(shutil.which(program))
        return new_user | {"PATH": str(folder)}

    return make


@pytest.fixture
def empty_mirror(tmp_path, monkeypatch):
    """Gives the driver a conda-forge whose index loads at once, and caches of its own."""
    write_channel(tmp_path / "mirror/conda-forge")
    monkeypatch.setitem(DRIVER_ENVIRONMENT, "CONDA_CHANNEL_ALIAS", (tmp_path / "mirror").as_uri())
    monkeypatch.setitem(DRIVER_ENVIRONMENT, "XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delitem(DRIVER_ENVIRONMENT, "RATTLER_CACHE_DIR")


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """The script that the driver finds under that name. It reports no GPU until rewritten."""
    script = tmp_path / "programs/nvidia-smi"
    script.parent.mkdir()
    script.write_text("#!/bin/sh\nexit 9\n")
    script.chmod(0o755)
    monkeypatch.setitem(DRIVER_ENVIRONMENT, "PATH", f"{script.parent}:{os.environ['PATH']}")
    monkeypatch.setitem(DRIVER_ENVIRONMENT, "CONDA_OVERRIDE_CUDA", "")
    return script


# These share `cpu_variant`, which takes minutes. So they go first, and to one process.
WITH_THE_REAL_VARIANT = ("test_doctor.py", "test_install.py", "test_wheels_of_build_all.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    def is_real(item):
        return item.path.parent.name == "packaging" and item.path.name in WITH_THE_REAL_VARIANT

    # The driver's own tests are short, and fill the end evenly.
    items.sort(key=lambda item: (not is_real(item), item.path.parent.name != "packaging"))
    for item in items:
        # Each other file stays whole, for its module's fixtures.
        group = "real" if is_real(item) else f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
