import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apex_channel.channel.backends import static
from apex_channel.channel.catalog import make_trial
from apex_channel.channel.packages import Dependencies
from apex_channel.channel.results import add_results
from apex_channel.channel.targets import parse_target
from apex_channel.util.junit import Tally
from bare_channels import publish
from publishing import Built, InFolder, pack, stem
from toy import CPU, GPU


@pytest.fixture
def yank(driver):
    def run(channel, *words, status=0):
        """These channels have one release, so a yank of its GPU build is a loss."""
        return driver("yank", "--force", "--channel", channel, *words, status=status)

    return run


@pytest.fixture
def promote(driver):
    def run(source, channel, *words, status=0):
        return driver("promote", "--from", source, "--to", channel, *words, status=status)

    return run


@pytest.fixture
def bare(built, tmp_path):
    """A channel that has packages and indexes, and nothing else."""
    publish(built.files, tmp_path / "bare")
    return InFolder(tmp_path / "bare")


def verified(place, built, passed, date):
    result = (
        GPU,
        built.file("app-1.0-cuda"),
        make_trial("verify", "3.12", "A100", date, Tally(), passed),
    )
    add_results(parse_target(place.target), [result])


def test_a_yank_keeps_the_file_survives_uploads_and_is_undone(place, built, upload, yank, tmp_path):
    upload(place, built)
    bad = built.file("app-1.0-cuda")
    assert yank(place, stem(bad), "--reason", "NaN").startswith(f"yanked {bad}\napp on a CUDA 12")
    assert f"leave out {GPU}: {bad} is yanked" in upload(place, built)
    upload(place, later := Built(tmp_path / "later", CPU, version="0.9"))
    assert place.hashes.keys() == {*built.files, *later.files} - {bad}
    assert place.indexed(".zst") == place.indexed()
    assert place.get(bad) == built.files[bad].read_bytes()
    assert json.loads(place.get("noarch/repodata.json"))["removed"] == [bad.partition("/")[2]]
    assert "yanked already" in yank(place, bad)

    assert yank(place, "--undo", "app-*cuda*") == f"restored {bad}\n"
    assert place.hashes == built.hashes | later.hashes
    assert json.loads(place.get("noarch/repodata.json"))["removed"] == []
    assert stem(bad) in place.install("app=*=cuda*", tmp_path)


def test_what_needs_a_yanked_package_leaves_and_returns_with_it(place, built, upload, yank):
    upload(place, built)
    yank(place, "app-*cuda*")
    assert f"{built.file('app-1.0-cpu')}, which needs a yanked" in yank(place, "glue-*")
    assert list(place.hashes) == [built.file("kernel")]
    assert "still yanked" in yank(place, "--undo", "app-*cpu*", status=2)
    yank(place, "--undo", "glue-*")
    assert place.hashes.keys() == built.files.keys() - {built.file("app-1.0-cuda")}


def test_a_yank_during_an_upload_takes_the_new_variant_too(place, built, upload, yank, monkeypatch):
    upload(place, built, "--only", CPU)
    yank(place, "glue-*")
    monkeypatch.setattr(static.StaticChannel, "hidden", lambda _: {})  # As it was a moment ago.
    upload(place, built)
    assert list(place.hashes) == [built.file("kernel")]
    yank(place, "--undo", "glue-*")
    assert place.hashes == built.hashes


def test_a_dry_or_mistaken_yank_writes_nothing(bare, yank, tmp_path):
    before = bare.snapshot()
    assert yank(bare, "kernel-*", "--dry-run").count("would yank") == 2
    assert 'Did you mean "app*"?' in yank(bare, "glue-*", "app", status=2)
    assert bare.snapshot() == before
    yank(tmp_path / "typo", "app-*", status=2)
    assert not (tmp_path / "typo").exists()


def test_a_package_that_was_altered_while_yanked_does_not_return(in_folder, built, upload, yank):
    upload(in_folder, built)
    yank(in_folder, bad := built.file("app-1.0-cpu"))
    in_folder.put(bad, pack(bad, content=b"altered"))
    assert "has been altered" in yank(in_folder, "--undo", bad, status=5)
    assert bad not in in_folder.hashes


def test_promote_copies_the_latest_builds_with_their_records(
    place, built, upload, promote, tmp_path
):
    upload(place, built)
    upload(place, old := Built(tmp_path / "old", CPU, version="0.9"))
    release = place.sibling("release")
    assert promote(place, release, "--dry-run").count("would send") == 4
    assert not release.names()
    promote(place, release, "--only", "cpu*")
    assert len(release.hashes) == 2
    promote(place, release)
    assert release.hashes == built.hashes
    promote(place, release, "--version", "0.9")
    assert release.hashes == built.hashes | old.hashes
    assert release.catalog == place.catalog
    release.assert_sound()


def test_promote_crosses_between_kinds(bucket, in_folder, built, upload, promote):
    upload(in_folder, built)
    promote(in_folder, bucket)
    promote(bucket.make_public(), copy := in_folder.sibling("copy"))
    assert copy.hashes == built.hashes and copy.catalog == in_folder.catalog


def test_promote_leaves_out_the_yanked_and_the_untested(in_folder, built, upload, promote, yank):
    upload(in_folder, built)
    in_folder.put(stray := "noarch/app-9-cpu_2.10_0.conda", pack(stray))
    yank(in_folder, "app-*cuda*")
    assert f"leave out {stray}" in promote(in_folder, release := in_folder.sibling("release"))
    assert release.hashes.keys() == {built.file("glue"), built.file("app-1.0-cpu")}


def test_promote_refuses_a_truncated_package(place, built, upload, promote):
    upload(place, built)
    place.put(file := built.file("app-1.0-cuda"), place.get(file)[:-9])
    assert "truncated or altered" in promote(place, release := place.sibling("release"), status=5)
    assert not release.names()


def test_a_failed_verification_blocks_promotion_until_it_passes(place, built, upload, promote):
    upload(place, built)
    verified(place, built, False, "2026-02-01T00:00:00Z")
    upload(place, built)
    release = place.sibling("release")
    assert f"{GPU} failed verify with Python 3.12 on A100" in promote(place, release, status=5)
    assert b"tests failed" in place.get("index.html") and not release.names()
    verified(place, built, True, "2026-02-02T00:00:00Z")
    promote(place, release)
    trials = [trial["by"] for one in release.catalog["variants"] for trial in one["trials"]]
    assert trials == ["build-all", "build-all", "verify"]


def test_promote_refuses_mistaken_channels(bare, promote, tmp_path):
    assert "same channel" in promote(bare, bare.root.as_uri(), status=2)
    assert "no tested variant" in promote(tmp_path / "typo", bare, status=2)
    assert "There are: 1.0" in promote(bare, tmp_path / "new", "--version", "2", status=2)


def test_without_a_catalog_the_best_add_on_joins_the_variants_that_it_fits(
    built, promote, tmp_path
):
    files = dict(built.files)
    for build, number, spec in (("a", 0, "app ==1.0"), ("b", 1, "app ==1.0"), ("c", 2, "app <0")):
        file = f"noarch/extra-1.0-{build}.conda"
        files[file] = tmp_path / build
        files[file].write_bytes(pack(file, build_number=number, constrains=[spec]))
    publish(files, tmp_path / "bare")
    copy = InFolder(tmp_path / "copy")
    promote(InFolder(tmp_path / "bare"), copy, "--only", CPU)
    (entry,) = copy.catalog["variants"]
    expected = ["noarch/extra-1.0-b.conda", built.file("glue"), built.file("app-1.0-cpu")]
    assert (entry["id"], list(entry["packages"])) == (CPU, expected)


def test_a_channel_with_no_catalog_works_with_every_command(bare, built, upload, promote, yank):
    assert "has no record of its tests" in promote(bare, copy := bare.sibling("copy"))
    assert copy.hashes == built.hashes
    assert [one["id"] for one in copy.catalog["variants"]] == [CPU, GPU]
    assert bare.get("apex-channel.json") is None
    yank(bare, "kernel-*")
    assert len(bare.hashes) == 2
    yank(bare, "--undo", "kernel-*")
    verified(bare, built, True, "2026-02-01T00:00:00Z")
    upload(bare, built)
    assert bare.hashes == built.hashes
    assert [len(one["trials"]) for one in bare.catalog["variants"]] == [1, 2]


@given(st.lists(st.sets(st.integers(0, 3)), min_size=8, max_size=8), st.sets(st.integers(0, 7)))
def test_exactly_the_packages_that_cannot_be_installed_are_stranded(needs, gone):
    """Packages 2n and 2n + 1 share a name, and need only earlier names."""
    needs = [{name for name in names if name < number // 2} for number, names in enumerate(needs)]
    records = {
        f"noarch/{number}": {"name": f"p{number // 2}", "version": str(number), "build": "0"}
        | {"depends": ["python", *(f"p{name} >=0" for name in names)]}
        for number, names in enumerate(needs)
    }

    def installs(number):
        met = (installs(2 * name) or installs(2 * name + 1) for name in needs[number])
        return number not in gone and all(met)

    expected = {f"noarch/{n}" for n in range(8) if n not in gone and not installs(n)}
    assert Dependencies(records).stranded({f"noarch/{n}" for n in gone}) == expected
