"""What users get after a publish, a yank, a promotion and a revert."""

import asyncio
import json
import os

import pytest
import rattler

import hosts
from apex_channel.channel import outputs
from apex_channel.channel.catalog import make_entry
from apex_channel.channel.forecast import moves
from apex_channel.channel.targets import parse_target
from apex_channel.net import credentials
from publishing import Built, InFolder, pack, sha, stem
from toy import CPU, GPU, PASSING_TEST
from wheelhouse import Wheelhouse

NUMBERS = {"cpu": 0, "cuda118": 218, "cuda129": 229, "cuda130": 130, "rocm63": 63, "rocm7": 71}


class Release(Built):
    """With the real recipes' names and ranks. Version 0.1 has an apex that pins PyTorch."""

    def __init__(self, root, version, *toolkits, source="a", time=1):
        super().__init__(root / f"{version}-{source}-{'-'.join(toolkits)}")
        self.records, digest = {}, f"h{source * 8}"
        for toolkit in toolkits:
            pin = [f"pytorch 2.10.* {toolkit}*"]
            pin += [f"__cuda >={toolkit[4:6]}"] if toolkit.startswith("cuda") else []
            own, pair = f"{toolkit}_{digest}", f"{toolkit}_pytorch210_{digest}"
            packages = {f"apex-{version}-{pair}": pin}
            if version != "0.1":
                packages = {f"apex-{version}-{own}": []}
                packages[f"apex-pytorch-{version}-{pair}"] = [f"apex =={version} {own}_*", *pin]
            hashes = {}
            for name, depends in packages.items():
                file = f"noarch/{name}_{NUMBERS[toolkit]}.conda"
                fields = {"build_number": NUMBERS[toolkit], "timestamp": 1_800_000_000_000 + time}
                self.files[file] = path = self.output.packages / digest[1:] / file
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data := pack(file, depends, **fields))
                hashes[file] = sha(data)
                keys = zip(("name", "version", "build"), stem(file).rsplit("-", 2), strict=True)
                self.records[file] = dict(keys) | fields | {"depends": depends}
            outputs.write_record(self.output, make_entry(f"{toolkit}-pytorch2.10", hashes))


def solved(channel):
    """What a real solver gives for `apex`."""
    source = rattler.Channel(channel.root.as_uri())
    index = rattler.SparseRepoData(source, "noarch", channel.root / "noarch/repodata.json")
    (record,) = asyncio.run(rattler.solve_with_sparse_repodata(["apex"], [index]))
    return f"{record.version}-{record.build}"


@pytest.fixture
def host(request, stranger, monkeypatch):
    with getattr(request, "param", hosts.Anaconda)().running() as host:
        monkeypatch.setenv(host.variable, hosts.TOKEN)
        yield host


@pytest.mark.parametrize("earlier", ["0.1", "0.2"])
def test_a_release_without_its_cuda_build_is_refused(in_folder, upload, tmp_path, earlier):
    upload(in_folder, Release(tmp_path, earlier, "cpu", "cuda129"))
    before, half = in_folder.snapshot(), Release(tmp_path, "0.3", "cpu")
    for option in ([], ["--dry-run"]):
        printed = upload(in_folder, half, *option, status=5)
        assert "apex on a CUDA 12 driver gets apex-0.3-cpu_" in printed and "--force" in printed
    assert in_folder.snapshot() == before
    upload(in_folder, half, Release(tmp_path, "0.3", "cuda129"))
    assert solved(in_folder).startswith("0.3-cuda129")
    assert "loses the GPU" in upload(in_folder, Release(tmp_path, "0.4", "cpu"), "--force")
    assert solved(in_folder).startswith("0.4-cpu")


@pytest.mark.parametrize(
    ("had", "new", "losers"),
    [
        ("cpu cuda129", "cuda129", set()),
        ("cpu", "cpu", set()),
        ("cpu cuda130", "cpu cuda129", set()),
        ("cpu cuda118 cuda129 cuda130", "cpu cuda118 cuda129 cuda130", set()),
        ("cpu cuda129 cuda130", "cpu cuda130", {12}),
        ("cpu cuda118 cuda129", "cpu cuda129", {11}),
        ("cuda129 cuda130", "cpu", {12, 13}),
    ],
)
@pytest.mark.parametrize("earlier", ["0.1", "0.2"])
def test_each_driver_is_a_kind_of_user(tmp_path, earlier, had, new, losers):
    before = Release(tmp_path, earlier, *had.split()).records
    after = before | Release(tmp_path, "0.3", *new.split()).records
    assert {move.user.driver for move in moves(before, after) if move.is_loss} == losers


@pytest.mark.parametrize(("new", "losers"), [("rocm63", {7}), ("rocm7", set()), ("cpu", {6, 7})])
def test_a_build_for_rocm_7_serves_rocm_6_but_not_the_reverse(tmp_path, new, losers):
    before = Release(tmp_path, "0.2", "rocm63", "rocm7").records
    after = before | Release(tmp_path, "0.3", new).records
    assert {move.user.driver for move in moves(before, after) if move.is_loss} == losers


def test_a_yank_says_what_users_get_and_a_loss_needs_force(in_folder, upload, driver, tmp_path):
    stable, yank = in_folder.sibling("stable"), ("yank", "--channel", in_folder)
    for channel in (stable, in_folder):
        upload(channel, Release(tmp_path, "0.2", "cpu", "cuda129"))
    upload(in_folder, Release(tmp_path, "0.3", "cpu", "cuda129"))
    before = in_folder.snapshot()
    assert "gets apex-0.3-cpu_" in driver(*yank, "apex-0.3-cuda*", status=5)
    assert in_folder.snapshot() == before

    printed = driver(*yank, "apex-0.3-*")
    assert "gets apex-0.2-cuda129_" in printed and "loses" not in printed
    assert "loses the GPU" in driver(*yank, "--undo", "apex-0.3-cpu*", status=5)
    assert "loses the GPU" in driver(*yank, "--undo", "apex-0.3-cpu*", "--force")

    promote = "promote", "--from", in_folder, "--to", stable
    assert "loses the GPU" in driver(*promote, status=5)
    assert solved(stable).startswith("0.2-cuda129")


def test_on_a_server_the_cpu_builds_come_last_and_leave_first(host, upload, driver, tmp_path):
    release = Release(tmp_path, "0.2", "cpu", "cuda130", "cuda129")
    upload(host, release)
    toolkits = [stem(file).rpartition("-")[2].split("_")[0] for file in host.files]
    assert toolkits == ["cuda129"] * 2 + ["cuda130"] * 2 + ["cpu"] * 2
    assert "loses the GPU" in upload(host, Release(tmp_path, "0.3", "cpu"), status=5)
    assert host.hashes == release.hashes
    host.requests.clear()
    driver("yank", "--channel", host, "apex-*", "--force")
    left = [json.loads(one.body)["basename"] for one in host.writes() if one.method == "DELETE"]
    assert ["-cpu_" in file for file in left] == [True] * 2 + [False] * 4


def test_build_all_holds_back_a_release_whose_cuda_variant_fails(toy, upload, tmp_path):
    upload(channel := InFolder(tmp_path / "channel"), Built(tmp_path / "old", GPU, version="0.9"))
    before = channel.snapshot()
    toy.set_test(f'{PASSING_TEST}\ntest ! -e "$PREFIX/share/kernel.txt"')
    process = toy.start("build-all", "--to", channel.target)
    printed = "".join(process.communicate())
    assert process.returncode and "loses the GPU" in printed
    assert toy.results() == {CPU: "publish failed", GPU: "test failed"}
    assert channel.snapshot() == before


def test_after_a_revert_users_get_the_earlier_build(in_folder, upload, driver, tmp_path):
    a, b, c = (
        Release(tmp_path, "0.2", "cpu", "cuda129", source=source, time=1000 * time)
        for time, source in enumerate("abc")
    )
    stable = in_folder.sibling("stable")
    for release, source in zip((a, b, a, b, a, c, a), "ababaca", strict=True):
        upload(in_folder, release)
        driver("promote", "--from", in_folder, "--to", stable)
        assert solved(in_folder) == solved(stable) == f"0.2-cuda129_h{source * 8}_229"
    before = in_folder.snapshot()
    upload(in_folder, a)
    assert in_folder.snapshot() == before
    in_folder.delete("noarch/repodata.json")
    upload(in_folder, Built(tmp_path / "other", CPU))
    assert solved(in_folder) == "0.2-cuda129_haaaaaaaa_229"


def test_a_revert_on_a_hosted_channel_names_what_to_yank(host, upload, driver, tmp_path):
    a, b = (Release(tmp_path, "0.2", "cpu", source=one, time=ord(one)) for one in "ab")
    upload(host, a)
    upload(host, b)
    assert "Yank or delete noarch/apex-0.2-cpu_hbbbbbbbb_0" in upload(host, a, status=5)
    driver("yank", "--channel", host, "*hbbbbbbbb*")
    upload(host, a)
    assert host.under("main") == a.files.keys()


def test_after_a_revert_only_the_earlier_wheel_is_on_offer(in_folder, upload, tmp_path):
    a, b = (Wheelhouse(tmp_path / tag, "cpu", build=f"-{tag}", content=tag) for tag in "12")
    upload(in_folder, a)
    upload(in_folder, b)
    for house in (a, b):
        upload(in_folder, house)
        wheels = in_folder.catalog["wheels"]
        assert [file for file in wheels if wheels[file]["yanked"] is None][-1:] == list(house.files)


@pytest.mark.parametrize("host", hosts.KINDS, indirect=True, ids=lambda kind: kind.kind)
def test_a_token_goes_only_to_the_server_that_it_is_for(host, built, upload, monkeypatch):
    variable = f"{host.kind.upper()}_SERVER_URL"
    for other in ("https://channels.test", f"https://{host.address}", "http://127.0.0.1:1"):
        monkeypatch.setenv(variable, other)
        assert f"was not sent, since {variable}" in upload(host, built, status=5)
    assert not host.requests
    monkeypatch.setenv(variable, f"http://{host.address}/")
    upload(host, built)
    assert host.hashes == built.hashes


@pytest.mark.usefixtures("stranger")
@pytest.mark.parametrize(
    ("server", "is_sent"),
    [("", False), ("hots.test", False), ("host.test", True), ("https://api.host.test:443", True)],
)
def test_a_token_that_names_no_server_stays_on_this_machine(monkeypatch, server, is_sent):
    monkeypatch.setenv("ANACONDA_API_KEY", hosts.TOKEN)
    monkeypatch.setenv("ANACONDA_SERVER_URL", server)
    target = parse_target("anaconda://host.test/me")
    assert bool(credentials.find(target.kind, target.host, target.api)) == is_sent


@pytest.mark.usefixtures("stranger")
def test_a_refused_catalog_stops_a_promotion(in_folder, built, upload, driver):
    upload(in_folder, built)

    def answer(request):
        return (
            (403, b"") if "apex-channel" in request.path else (200, in_folder.get(request.path[3:]))
        )

    with hosts.Host().running() as web:
        web.fault, copy = answer, in_folder.sibling("copy")
        printed = driver("promote", "--from", f"http://{web.address}/c", "--to", copy, status=5)
    assert "403 for apex-channel.json" in printed and "s3:ListBucket" in printed
    assert not copy.names()


@pytest.mark.parametrize("asked", [None, "public", "private"])
def test_anaconda_is_told_a_visibility_only_if_asked(host, built, upload, asked):
    upload(host, built, *(["--visibility", asked] if asked else []))
    pages = [json.loads(one.body) for one in host.writes() if "/package/" in one.path]
    assert [page.get("public") for page in pages] == [asked and asked == "public"] * 3


def test_a_private_upload_goes_to_no_public_package(host, in_folder, built, upload):
    upload(host, built, "--only", CPU)
    host.requests.clear()
    assert "is not private" in upload(host, built, "--visibility", "private", status=5)
    assert not host.writes()
    assert "only for anaconda" in upload(in_folder, built, "--visibility", "private", status=2)


def test_the_index_is_of_version_1_and_no_stale_one_comes_before_it(in_folder, built, upload):
    in_folder.put("noarch/repodata.json", b'{"repodata_version": 2}')
    in_folder.put(stale := "noarch/current_repodata.json", b"{}")
    upload(in_folder, built)
    for subdir in ("linux-64", "noarch"):
        assert json.loads(in_folder.get(f"{subdir}/repodata.json"))["repodata_version"] == 1
    assert in_folder.get(stale) is None


def test_build_all_refuses_a_bad_channel_at_once(in_folder, driver, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build = "build-all", "--project", tmp_path, "--output", tmp_path / "output", "--to"
    for remote in ("host:/x", "me@host:x"):
        assert "another machine" in driver(*build, remote, status=2)
    assert "a part of a release" in driver(*build, in_folder, "--shard", "1/2", status=2)
    assert not list(tmp_path.iterdir())
    in_folder.put("noarch", b"")
    assert "noarch is a file" in driver(*build, in_folder, status=5)
    (in_folder.root / "linux-64").mkdir(mode=0o555)
    # Root may write anywhere.
    monkeypatch.setattr(os, "access", lambda path, _: bool(os.stat(path).st_mode & 0o200))
    assert "linux-64: permission denied" in driver(*build, in_folder, status=5)
    assert not (tmp_path / "output").exists()
