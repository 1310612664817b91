"""The real pip and uv against published indexes, with a decoy in the place of PyPI's apex."""

import os
import re
import shlex
import threading

import pytest

from apex_channel.channel.passed_wheels import write_index
from apex_channel.channel.serve import ChannelServer
from loopback import HOST, serve_folder
from toy import CHECKOUT
from wheelhouse import Venv, Wheelhouse, pip_lines, write_gh, write_wheel

SLOW = pytest.mark.slow
INSTALLERS = ["pip", "uv"]


@pytest.fixture
def decoy(tmp_path):
    """The settings of a machine that always consults a second index as well."""
    for name, version in (("apex", "9.0"), ("apex", "0.1.0"), ("torch", "9.0")):
        write_wheel(tmp_path / "decoy" / name, version, name, requires=())
    with serve_folder(tmp_path / "decoy") as server:
        yield dict.fromkeys(
            ("PIP_EXTRA_INDEX_URL", "UV_EXTRA_INDEX_URL"), f"http://{server.address}"
        )


@pytest.fixture
def house(tmp_path):
    return Wheelhouse(tmp_path / "house", "cpu", "cuda129")


@pytest.fixture
def served(in_folder, house, upload):
    """The arguments of each line on the page, as a browser shows them."""
    house.add_wheel("cuda130", python=">=3.99")
    upload(in_folder, house)
    with ChannelServer(in_folder.root, HOST, 0) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        page = in_folder.get("index.html").replace(
            in_folder.root.as_uri().encode(), server.url.encode()
        )
        yield [shlex.split(line)[2:] for line in pip_lines(page)]
        server.shutdown()


@pytest.mark.parametrize("installer", INSTALLERS)
def test_the_pages_line_never_takes_the_decoy(served, decoy, installer, tmp_path):
    _, cuda, unfit = served
    venv = Venv(tmp_path / "venv", installer)
    # Without the version the decoy wins, even beside our index.
    venv.install(*cuda[:-1], "apex", **decoy)
    assert venv.installed == {"apex-9.0"}
    venv.install(*unfit, succeeds=False, **decoy)
    assert venv.installed == {"apex-9.0"}
    if installer == "uv":  # It asks only the first index that knows the name.
        venv.install(*cuda, succeeds=False, **decoy)
        cuda[cuda.index("--index-url")] = "--index"
    venv.install(*cuda, **decoy)
    assert venv.installed == {"apex-0.1.0+cuda129"}


@pytest.mark.parametrize("installer", [pytest.param("pip", marks=SLOW), "uv"])
def test_a_bucket_is_an_index(bucket, house, upload, driver, installer, tmp_path):
    house.add_wheel("cpu", "0.2")
    upload(bucket, house)
    driver("yank", "--channel", bucket, "apex-0.2+cpu", "--reason", "a bad kernel")
    bucket.make_public()
    line = shlex.split(pip_lines(bucket.get("index.html"))[0])[2:]
    venv = Venv(tmp_path / "venv", installer)
    venv.install(*line)
    assert venv.installed == {"apex-0.1.0+cpu"}
    assert "a bad kernel" in venv.install(*line[:-1], "apex==0.2+cpu")


@pytest.mark.parametrize("installer", [pytest.param("pip", marks=SLOW), "uv"])
def test_a_releases_page_finds_the_wheel_beside_it(house, driver, installer, monkeypatch, tmp_path):
    write_gh(tmp_path / "bin")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    driver("attach", "--tag", "v1", "--output", house.root)
    venv, page = Venv(tmp_path / "venv", installer), tmp_path / "bin/v1/index-cpu.html"
    venv.install("--no-deps", "--no-index", "--find-links", page, "apex==0.1.0+cpu")
    assert venv.installed == {"apex-0.1.0+cpu"}


@pytest.mark.parametrize("installer", [pytest.param("pip", marks=SLOW), "uv"])
def test_the_output_folder_is_an_index_with_hashes(house, installer, tmp_path):
    write_index(house.folder)
    venv = Venv(tmp_path / "venv", installer)
    venv.install("--no-deps", "--index-url", f"{house.folder.as_uri()}/cpu", "apex==0.1.0+cpu")
    assert venv.installed == {"apex-0.1.0+cpu"}
    if installer == "pip":  # uv checks hashes only if it is asked to.
        house.add_wheel("cuda129", content="altered")
        line = "--no-deps", "--index-url", f"{house.folder.as_uri()}/cuda129", "apex==0.1.0+cuda129"
        assert "DO NOT MATCH THE HASHES" in venv.install(*line, succeeds=False)


def test_no_documented_command_asks_an_index_for_a_bare_apex():
    pages = [CHECKOUT / "README.md", *CHECKOUT.glob("docs/**/*.md")]
    lines = [one for page in pages for one in re.findall(r"pip install [^`\n]*", page.read_text())]
    assert any('"apex==' in line for line in lines)
    for line in lines:
        assert "--extra-index-url" not in line
        for pin in re.findall(r"""[ "']apex(?![\w-])(\S*)""", line):
            assert re.match(r"==[\w.]+\+", pin), line
