"""Wheels and the sdist in `upload`, `promote`, `yank` and `attach`."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

import hosts
from apex_channel.channel.passed_wheels import record_path, write_index
from publishing import Built, InFolder, sha
from toy import CPU, GPU
from wheelhouse import RUN, Wheelhouse, listed, pip_lines, write_gh

# What release 0.1's `wheels` wrote for a toy project, and the catalog that its `upload` then wrote.
EARLIER = Path(__file__).with_name("wheels_of_0.1")


@pytest.fixture
def house(tmp_path):
    return Wheelhouse(tmp_path / "house", "cpu", "cuda129")


def test_the_output_folders_index_lists_only_what_passed(house):
    untested, altered = house.add_wheel("cpu", "0.2"), house.add_wheel("cuda130")
    write_index(house.folder)
    assert listed(InFolder(house.root)) == house.hashes
    untested.with_name(f"{untested.name}.json").unlink()
    altered.write_bytes(altered.read_bytes() + b"\0")
    write_index(house.folder)
    assert sorted(listed(InFolder(house.root))) == list(house.files)[:2]
    assert 'data-requires-python="&gt;=3.9"' in (house.folder / "cpu/apex/index.html").read_text()
    assert 'href="apex/"' in (house.folder / "cpu/index.html").read_text()
    assert not list(house.folder.glob("cuda130/**/*.html"))


def test_uploads_add_up_and_a_repeated_one_changes_nothing(place, house, built, upload, tmp_path):
    sdist = house.add_sdist()
    assert f"would send {sdist}" in upload(place, house, built, "--dry-run")
    assert not place.names()
    assert "cpu-wheel, cuda129-wheel, sdist. New packages: 7" in upload(place, house, built)
    before = place.snapshot()
    house.add_sdist()
    assert "New packages: 0" in upload(place, house)
    assert place.snapshot() == before and before[sdist] == (house.root / sdist).read_bytes()

    upload(place, later := Wheelhouse(tmp_path / "later", "cuda129", version="0.10"))
    upload(place, older := Wheelhouse(tmp_path / "older", "cuda129", version="0.9"))
    upload(place, more := Built(tmp_path / "more", CPU, GPU, version="2.0"))
    assert listed(place) == house.hashes | later.hashes | older.hashes
    assert place.hashes == built.hashes | more.hashes
    ends = [line.rpartition("/wheels/")[2] for line in pip_lines(place.get("index.html"))]
    assert ends == ['cpu "apex==0.1.0+cpu"', 'cuda129 "apex==0.10+cuda129"', sdist[7:]]


def test_an_output_folder_of_the_last_release_is_published_as_it_was_then(in_folder, upload):
    upload(in_folder, Built(EARLIER))
    assert in_folder.catalog == InFolder(EARLIER).catalog
    assert b"Tested with PyTorch 2.7.1, 2.9.0." in in_folder.get("index.html")


def test_a_channel_of_the_last_release_keeps_its_wheels(in_folder, upload, tmp_path):
    shutil.copytree(EARLIER, in_folder.root)
    earlier = in_folder.catalog["wheels"]
    upload(in_folder, house := Wheelhouse(tmp_path / "house", "cpu", version="1.1"))
    assert earlier.items() < in_folder.catalog["wheels"].items()
    wheels = {file: one["sha256"] for file, one in earlier.items() if file.endswith(".whl")}
    assert listed(in_folder) == wheels | house.hashes


def test_the_tests_of_one_wheel_in_two_shards_add_up(in_folder, house, upload, tmp_path):
    shard, check = Wheelhouse(tmp_path / "shard"), RUN | {"by": "build-all", "torch": "2.5.1"}
    record = record_path(shard.add_wheel("cpu"))
    record.write_text(json.dumps(json.loads(record.read_text()) | {"tests": [check]}))
    upload(in_folder, house, shard)
    assert in_folder.catalog["wheels"][house.file("cpu/")]["tests"] == [RUN, check]
    words = b"Tested with PyTorch 2.10.0. Passed a short check with PyTorch 2.5.1."
    assert words in in_folder.get("index.html")


def test_only_chooses_among_wheels_too(in_folder, house, built, upload):
    house.add_sdist()
    upload(in_folder, house, built, "--only", "*-pytorch*")
    assert "wheels" not in in_folder.catalog and not (in_folder.root / "wheels").exists()
    assert ": cpu-pytorch2.10, cpu-wheel." in upload(in_folder, house, built, "--only", "cpu*")
    assert list(in_folder.catalog["wheels"]) == [house.file("cpu/")]


def test_an_sdist_goes_only_with_a_wheel_of_its_version(in_folder, upload, tmp_path):
    house = Wheelhouse(tmp_path / "house", "cpu", version="0.0.1")
    sdist = house.add_sdist()
    upload(in_folder, house)
    assert in_folder.get(sdist) is None and listed(in_folder) == house.hashes


def test_changed_sources_add_a_build_and_leave_the_sdist(
    in_folder, house, upload, driver, tmp_path
):
    sdist = house.add_sdist()
    upload(in_folder, house)
    later = Wheelhouse(tmp_path / "later", "cpu", build="-2", content="other")
    path = later.root / later.add_sdist()
    path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes())))
    record_path(path).write_text(json.dumps({"format": 1, "sha256": sha(path.read_bytes())}))
    assert "never overwritten" in upload(in_folder, later, "--only", "sdist", status=5)
    assert f"leave out {sdist}" in upload(in_folder, later)
    assert in_folder.get(sdist) == (house.root / sdist).read_bytes()
    assert listed(in_folder) == house.hashes | later.hashes
    assert len(pip_lines(in_folder.get("index.html"))) == 3
    stable = in_folder.sibling("stable")
    driver("promote", "--from", in_folder, "--to", stable, "--only", "cpu*")
    assert listed(stable) == later.hashes


def test_a_published_wheel_is_never_overwritten(place, house, built, upload, tmp_path):
    upload(place, house)
    rival = Wheelhouse(tmp_path / "rival", "cuda129", "cuda130", content="other")
    before = place.snapshot()
    assert "Raise apex's version" in upload(place, rival, built, status=5)
    assert "hold different builds" in upload(place, rival, house, status=5)
    assert place.snapshot() == before

    place.delete(house.file("cuda129/"))
    assert "never overwritten" in upload(place, rival, status=5)
    upload(place, built)
    assert list(listed(place)) == [house.file("cpu/")]
    upload(place, house)
    assert listed(place) == house.hashes


@pytest.mark.parametrize(
    ("suffix", "change", "status", "words"),
    [
        ("", lambda data: data[:-1], 5, "not the file that was tested"),
        (".json", lambda data: data[:-1], 2, "is damaged"),
        (".json", lambda data: data.replace(b'"cuda129"', b'"cpu"'), 2, "is damaged"),
        (".json", lambda data: data.replace(b'"tests": [', b'"other": ['), 2, "is damaged"),
        (".json", lambda data: data.replace(b'"format": 1', b'"format": 2'), 5, "later driver"),
    ],
)
def test_one_bad_wheel_stops_everything(
    in_folder, house, built, upload, suffix, change, status, words
):
    path = house.root / (house.file("cuda129/") + suffix)
    path.write_bytes(change(path.read_bytes()))
    assert words in upload(in_folder, built, house, status=status)
    assert not in_folder.names()


@pytest.mark.parametrize(
    ("version", "status", "words"), [("9+cpu", 5, "its name says"), ("0.1.0", 2, "VERSION+TOOLKIT")]
)
def test_a_renamed_wheel_is_refused(in_folder, house, upload, version, status, words):
    for path in list(house.folder.glob("cpu/*")):
        path.rename(path.with_name(path.name.replace("0.1.0+cpu", version)))
    assert words in upload(in_folder, house, status=status)


def test_a_hosted_channel_says_that_it_holds_no_wheels(house, built, upload, stranger, monkeypatch):
    monkeypatch.setenv("QUETZ_API_KEY", hosts.TOKEN)
    with hosts.Quetz().running() as host:
        assert "holds only conda packages" in upload(host.target, house, status=2)
        assert not host.files
        assert "leave out the wheels and the sdist" in upload(host.target, house, built)
        assert len(host.files) == len(built.files)


def test_a_shared_folder_stays_the_groups(in_folder, house, upload):
    in_folder.root.mkdir(parents=True)
    in_folder.root.chmod(0o2775)
    upload(in_folder, house)
    assert {path.stat().st_mode & 0o777 for path in in_folder.root.glob("wheels/**/")} == {0o775}


@pytest.mark.parametrize(
    "place", ["in_folder", pytest.param("bucket", marks=pytest.mark.slow)], indirect=True
)
def test_a_yanked_wheel_is_marked_and_is_not_promoted(place, house, built, upload, driver):
    sdist, bad = house.add_sdist(), house.add_wheel("cpu", "0.2")
    upload(place, house, built)
    yank, before = ("yank", "--channel", place, "apex-0.2*"), place.snapshot()
    assert f"would yank wheels/cpu/{bad.name}" in driver(*yank, "--dry-run")
    assert "has no package" in driver(*yank, "nothing", status=2)
    assert place.snapshot() == before
    driver(*yank, "--reason", '"NaN" <b>')
    assert "it is yanked" in upload(place, house)
    assert b'data-yanked="&quot;NaN&quot; &lt;b&gt;"' in place.get("wheels/cpu/apex/index.html")
    assert pip_lines(place.get("index.html"))[0].endswith('"apex==0.1.0+cpu"')
    assert place.hashes == built.hashes

    driver("promote", "--from", place, "--to", stable := place.sibling("stable"))
    assert listed(stable) == {f: sha for f, sha in house.hashes.items() if "-0.2+" not in f}
    assert stable.get(sdist) == place.get(sdist) and stable.hashes == built.hashes

    assert "restored wheels/cpu/" in driver(*yank, "--undo")
    assert place.snapshot() == before
    driver("promote", "--from", place, "--to", stable, "--version", "0.2")
    assert listed(stable) == house.hashes


def test_attach_resumes_and_replaces_nothing(house, driver, monkeypatch, tmp_path):
    sdist = house.add_sdist()
    attach, release = ("attach", "--tag", "v1", "--output", house.root), tmp_path / "bin/v1"
    monkeypatch.setenv("PATH", str(release.parent))
    assert "needs GitHub's program gh" in driver(*attach, status=2)
    write_gh(release.parent)
    assert "would attach index-cpu.html" in driver(*attach, "--dry-run")
    assert not release.exists()

    monkeypatch.setenv("FAIL_AT", "+cuda129")
    assert "HTTP 502" in driver(*attach, status=5)
    assert list(release.glob("*+cpu*")) and not list(release.glob("*.html"))
    assert (draft := release.with_name("v1.draft")).exists()
    monkeypatch.delenv("FAIL_AT")
    assert "published the release v1" in driver(*attach) and not draft.exists()
    files = {path.name: path.read_bytes() for path in [*house.files.values(), house.root / sdist]}
    assets = InFolder(release).snapshot()
    assert assets.keys() - files.keys() == {"index-cpu.html", "index-cuda129.html"}
    assert files.items() <= assets.items()

    monkeypatch.setenv("NO_DIGESTS", "1")
    assert driver(*attach).count("is there already") == len(assets)
    house.add_wheel("cuda130")
    assert "published and immutable" in driver(*attach, status=5)
    house.add_wheel("cpu", content="other")
    assert "never overwritten" in driver(*attach, status=5)
    monkeypatch.delenv("NO_DIGESTS")
    assert "never overwritten" in driver(*attach, status=5)
    assert InFolder(release).snapshot() == assets
