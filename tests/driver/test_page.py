"""The channel's page, and `serve`."""

import http.client
import json
import re
import signal
import socket
from html.parser import HTMLParser
from urllib.parse import urlsplit

import pytest

from apex_channel.channel.catalog import Catalog
from apex_channel.channel.page import render
from apex_channel.channel.passed_wheels import record_path, recorded
from apex_channel.net.condarc import channel_url
from bare_channels import publish, update_indexes
from publishing import Built, InFolder
from stand_ins import add_package
from toy import CPU, GPU, Toy
from wheelhouse import Wheelhouse

MARKUP = '<img src=x onerror="alert(1)"></td><script>alert(2)</script>&amp;'


class Page(HTMLParser):
    def __init__(self, data):
        super().__init__()
        self.tags, self.text, self.rows, self.cell = [], "", [], None
        self.feed(data.decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.cell = []

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self.rows[-1].append(" ".join(self.cell))

    def handle_data(self, data):
        self.text += data
        if self.cell is not None:
            self.cell.append(data)


def test_the_page_has_the_grid_the_tests_and_the_install_line(in_folder, upload, tmp_path):
    built = Built(tmp_path / "out", CPU, "cpu-pytorch2.9", "cuda130-pytorch2.10")
    built.add(GPU, gpu="NVIDIA H100")
    upload(in_folder, built, Built(tmp_path / "old", CPU, version="0.9"))
    page = Page(in_folder.get("index.html"))
    assert page.rows[:3] == [
        ["PyTorch", "cpu", "cuda129", "cuda130"],
        ["2.10", "1.0 tested", "1.0 tested on NVIDIA H100", "1.0 not run on a GPU"],
        ["2.9", "1.0 tested", "·", "·"],
    ]
    trial = ["build-all", "passed", "3.13", "NVIDIA H100", "12 passed", "3 passed", "2026-01-02"]
    assert trial in page.rows
    assert f"conda install -c {in_folder.root.as_uri()} -c conda-forge appCopy" in page.text


def lines(channel, *pairs, wheels=()):
    """Publishes each pair's package and some wheels. Returns the commands above the grid."""
    for name, build, number in pairs:
        add_package(channel.root, name, "1.0", f"{build}_h1_{number}", number)
    update_indexes(channel.root)
    index, house = channel.indexed(), Wheelhouse(channel.root.parent / "house", *wheels)
    page = render(Catalog.infer(index), index, ["URL"], recorded(house.folder))
    return re.findall(r"(?m)^(.*)Copy$", Page(page.partition(b"<h2>")[0]).text)


def test_the_page_starts_with_the_line_for_each_kind_of_user(in_folder):
    pairs = [
        ("apex-pytorch", "cpu_pytorch210", 210),
        ("apex-pytorch", "cuda129_pytorch210", 229210),
        ("apex-pytorch", "cuda130_pytorch210", 130210),
        ("apex-rocm-pytorch", "rocm63_pytorch28", 0),
    ]
    assert lines(in_folder, *pairs, wheels=["cpu", "cuda129", "cuda130", "rocm63"]) == [
        "conda install -c URL apex",
        "conda create -n apex -c URL -c conda-forge apex-pytorch",
        "conda install -c URL apex-rocm",
        'pip install --no-deps --index-url URL/wheels/cuda129 "apex==0.1.0+cuda129"',
        'conda install -c URL "apex=*=cpu*"',
        "pixi workspace channel add URL && pixi add apex",
    ]


@pytest.mark.parametrize(("toolkit", "served"), [("rocm63", b"6"), ("rocm7", b"6 or later")])
def test_the_page_says_which_rocm_the_channel_serves(in_folder, toolkit, served):
    lines(in_folder, ("apex-rocm-pytorch", f"{toolkit}_pytorch210", 0))
    index = in_folder.indexed()
    assert b"for ROCm %s in a conda" % served in render(Catalog.infer(index), index, ["URL"], {})


def test_the_page_has_no_line_that_the_channel_cannot_serve(in_folder):
    rocm = lines(in_folder.sibling("amd"), ("apex-rocm-pytorch", "rocm63_pytorch28", 0))
    assert rocm == ["conda install -c URL apex-rocm"]
    cuda = lines(in_folder, ("apex-pytorch", "cuda129_pytorch210", 229210))
    assert [line.split()[-1] for line in cuda] == ["apex", "apex-pytorch", "apex"]


def test_text_stays_text(in_folder, upload, driver, tmp_path):
    upload(in_folder, Built(tmp_path / "out", CPU, GPU, gpu=MARKUP))
    driver("yank", "--channel", in_folder, "app-*cpu*", "--reason", MARKUP)
    page = Page(in_folder.get("index.html"))
    assert page.text.count(MARKUP) == 3
    assert "img" not in page.tags and page.tags.count("script") == 1


def test_a_wheels_record_and_yank_stay_text(in_folder, upload, driver, tmp_path):
    house = Wheelhouse(tmp_path / "house", "cuda129")
    record = record_path(house.add_wheel("cpu"))
    record.write_text(record.read_text().replace('"2.10.0"', json.dumps(MARKUP)))
    upload(in_folder, house)
    driver("yank", "--channel", in_folder, "apex-0.1.0+cuda129", "--reason", MARKUP)
    page = Page(in_folder.get("index.html"))
    assert page.text.count(MARKUP) == 2
    assert "img" not in page.tags and page.tags.count("script") == 1


def test_a_page_of_the_owners_stays(in_folder, built, upload):
    in_folder.put("index.html", b"mine")
    upload(in_folder, built)
    assert in_folder.get("index.html") == b"mine"


@pytest.fixture
def served(built, tmp_path):
    """The default channel, with no page or catalog, and its URL."""
    publish(built.files, built.output.channel)
    process = Toy(tmp_path).start("serve", "--port", "0")
    yield InFolder(built.output.channel), process.stdout.readline().split()[-1]
    process.send_signal(signal.SIGTERM)
    _, log = process.communicate()
    assert process.returncode == 0 and "Traceback" not in log and "planted" not in log


def get(url, path, **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.request("GET", path, headers=headers)
    reply = connection.getresponse()
    return reply.status, reply.read(), reply.headers["ETag"]


def test_serve_offers_the_channel_on_loopback(served, driver, stranger, tmp_path):
    channel, url = served
    assert urlsplit(url).hostname == "127.0.0.1" and channel_url(url) == url
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", urlsplit(url).port))
    assert Page(get(url, "/")[1]).rows[1] == ["2.10", *["1.0 no record of tests"] * 2]
    assert "Choose another" in driver("serve", channel, "--port", urlsplit(url).port, status=2)

    path = "/apex-channel/noarch/repodata.json"
    tag = get(url, path)[2]
    assert get(url, path, **{"If-None-Match": tag})[0] == 304
    driver("yank", "--channel", channel, "app-*cuda*", "--force")
    assert get(url, path, **{"If-None-Match": tag})[:2] == (
        200,
        channel.get("noarch/repodata.json"),
    )
    channel.target = url
    assert len(channel.install("app", tmp_path)) == 2


def test_serve_offers_nothing_but_the_channel(served, driver, tmp_path):
    channel, url = served
    (tmp_path / "private").write_text("private")
    for name in ("notes.txt", "noarch/.a.partial"):
        channel.put(name, b"private")
    (channel.root / "noarch/link-1-0.conda").symlink_to(tmp_path / "private")
    paths = [".lock", "notes.txt", "noarch/", "noarch/.a.partial", "noarch/link-1-0.conda"]
    paths += ["../../private", "noarch/..%2f..%2f..%2fprivate", "%00", "t/planted/a?key=planted"]
    assert {get(url, f"/{path}")[0] for path in paths} == {404}
    assert "is not a channel" in driver("serve", tmp_path, status=2)
