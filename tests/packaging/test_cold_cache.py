"""Steps that start together on an empty package cache, and need the same package."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler

import pytest

from apex_channel.net.solver import Solver
from apex_channel.net.tools import BUILDERS
from building import installed, toy_in_both_forms
from loopback import PACKAGE, Server, write_channel
from toy import DRIVER_ENVIRONMENT, GPU

PATIENCE_SECONDS = 3


@pytest.fixture
def mirror(tmp_path):
    """Holds back the package's first download until a second asks, so that the two overlap.

    Whoever finishes second deletes the folder that the first is linking from.
    """
    write_channel(tmp_path / "mirror/conda-forge")
    has_rival = threading.Event()

    class Slow(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=tmp_path / "mirror")

        def do_GET(self):
            if PACKAGE in self.path:
                server.requests.append(self.path)
                (has_rival if server.is_asked.is_set() else server.is_asked).set()
                has_rival.wait(PATIENCE_SECONDS)
            super().do_GET()

        def log_message(self, *_):
            pass

    with Server(Slow, None).running() as server:
        server.is_asked = threading.Event()
        server.variables = {
            "CONDA_CHANNEL_ALIAS": f"http://{server.address}",
            "RATTLER_CACHE_DIR": str(tmp_path / "cache"),
        }
        yield server


@pytest.fixture
def toy(tmp_path):
    """`glue` and `kernel` are built side by side, and with the same package."""
    toy = toy_in_both_forms(tmp_path / "toy")
    needs = f"requirements:\n  build:\n    - {PACKAGE}\n"
    for form in ("recipe.yaml", "meta.yaml"):
        toy.edit(f"recipes/kernel/{form}", "requirements:\n", needs)
        toy.edit(f"recipes/glue/{form}", "source:", f"{needs}source:")
    return toy


@pytest.mark.parametrize(
    "builder", [BUILDERS[0], *(pytest.param(one, marks=pytest.mark.slow) for one in BUILDERS[1:])]
)
def test_builds_unpack_a_package_once_and_then_compile_side_by_side(toy, mirror, tmp_path, builder):
    installed(builder)
    for name, other in [("glue", "kernel"), ("kernel", "glue")]:
        toy.set_build(
            name,
            f'set -e; touch {tmp_path}/{name}; echo "glue for 2.10"\n'
            f"timeout 120 sh -c 'until [ -e {tmp_path}/{other} ]; do sleep 0.1; done'",
        )
    toy.run("build-all", "--only", GPU, "--jobs", "2", "--builder", builder, **mirror.variables)
    assert toy.results() == {GPU: "published"}
    assert len(mirror.requests) == 1


def test_an_install_waits_for_the_build_of_another_run(toy, mirror, tmp_path, monkeypatch):
    for name, value in mirror.variables.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setitem(DRIVER_ENVIRONMENT, name, value)
    solver = Solver()
    records = solver.solve([PACKAGE], solver.machine)
    with ThreadPoolExecutor() as pool:
        run = pool.submit(toy.run, "build-shared", "--only", GPU, "--jobs", "1")
        assert mirror.is_asked.wait(120)
        solver.install(records, tmp_path / "env")
        run.result()
    assert (tmp_path / f"env/share/{PACKAGE}.txt").read_text() == "mirrored\n"
    assert len(mirror.requests) == 1
