"""Uploads that are killed, run out of space, or meet each other."""

import errno
import itertools
import multiprocessing
import os
import random
import signal
import subprocess

import pytest

from apex_channel.util import files
from publishing import Built, InFolder, stem
from toy import CPU, DRIVER, DRIVER_ENVIRONMENT, GPU
from victim import run_until
from wheelhouse import Wheelhouse, listed

KILLS = 50
PUBLISHERS = 8


@pytest.fixture(scope="module")
def processes():
    """Makes processes that have their imports done, and none of py-rattler's threads."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["apex_channel.cli", "apex_channel.channel.backends.s3", "pytest"]
    )
    return context


@pytest.fixture
def start(processes):
    def start(*arguments, moment=0, barrier=None):
        words = [str(getattr(one, "target", one)) for one in arguments]
        count = processes.Value("i", 0, lock=False)
        process = processes.Process(
            target=run_until, args=(words, dict(os.environ), moment, count, barrier)
        )
        process.start()
        return process, count

    return start


def finish(process, count):
    process.join()
    return process.exitcode, count.value


@pytest.mark.parametrize(
    "place", ["in_folder", pytest.param("bucket", marks=pytest.mark.slow)], indirect=True
)
def test_an_upload_killed_at_any_moment_leaves_a_sound_channel(place, start, upload, tmp_path):
    earlier = Built(tmp_path / "earlier", CPU, version="0.9")
    built = Built(tmp_path / "new", CPU, GPU, size=40_000)
    upload(place, earlier)
    status, moments = finish(*start("upload", "--output", built.root, "--to", place))
    assert status == 0
    states = set()
    for moment in random.Random(0).sample(range(1, moments + 1), KILLS):
        channel = place.sibling(f"killed-{moment}")
        upload(channel, earlier)
        arguments = "upload", "--output", built.root, "--to", channel
        assert finish(*start(*arguments, moment=moment))[0] == -signal.SIGKILL
        channel.assert_sound()
        assert channel.hashes.items() >= earlier.hashes.items()
        states.add((len(channel.names() & built.files.keys()), len(channel.hashes)))
        assert len(channel.install("app", tmp_path / f"user-{moment}")) in (2, 3)
        upload(channel, built)
        assert channel.hashes == earlier.hashes | built.hashes
        assert channel.indexed(".zst") == channel.indexed()
        assert channel.names() == place.names() and channel.catalog == place.catalog
    assert len(states) >= 5


@pytest.mark.slow
@pytest.mark.parametrize("undo", [[], ["--undo"]])
def test_a_killed_yank_leaves_a_sound_channel(in_folder, built, start, upload, driver, undo):
    for moment in itertools.count(1, 3):
        channel = in_folder.sibling(f"killed-{moment}")
        upload(channel, built)
        arguments = "yank", "--channel", channel, "glue-*", "--force"
        if undo:
            driver(*arguments)
        status, _ = finish(*start(*arguments, *undo, moment=moment))
        channel.assert_sound()
        driver(*arguments, *undo)
        assert len(channel.hashes) == len(channel.indexed(".zst")) == (4 if undo else 1)
        if status == 0:
            break
    assert moment > 10


def test_publishers_at_once_lose_nothing(place, start, processes, upload, tmp_path):
    upload(place, old := Built(tmp_path / "old", CPU, version="0.9"))
    variants = [f"cuda12{n % 2}-pytorch2.{n // 2}" for n in range(PUBLISHERS)]
    shards = [Built(tmp_path / variant, variant, size=20_000) for variant in variants]
    commands = [("upload", "--output", one.root, "--to", place) for one in shards]
    commands.append(("yank", "--channel", place, "glue-0.9-*"))
    barrier = processes.Barrier(len(commands))
    started = [start(*command, barrier=barrier) for command in commands]
    assert [finish(*one)[0] for one in started] == [0] * len(commands)
    assert place.hashes == {file: sha for one in shards for file, sha in one.hashes.items()}
    assert place.indexed(".zst") == place.indexed()
    assert place.catalog["yanks"].keys() == old.files.keys()
    assert all(f"<h3>{variant}</h3>".encode() in place.get("index.html") for variant in variants)
    place.assert_sound()
    assert place.install("app=*=cuda121_2.3_*", tmp_path) == set(map(stem, shards[-1].files))


def test_of_rivals_for_the_same_names_exactly_one_wins(place, start, processes, tmp_path):
    rivals = [Built(tmp_path / str(seed), CPU, seed=seed) for seed in range(4)]
    barrier = processes.Barrier(len(rivals))
    started = [start("upload", "--output", b.root, "--to", place, barrier=barrier) for b in rivals]
    statuses = [finish(*one)[0] for one in started]
    assert sorted(statuses) == [0, 5, 5, 5]
    assert place.hashes == rivals[statuses.index(0)].hashes
    place.assert_sound()


def test_a_disk_that_fills_at_any_write_leaves_a_sound_channel(
    in_folder, built, upload, monkeypatch
):
    writes = 4 + 1 + 4 + 1  # The packages, the catalog, the indexes and the page.
    for allowed in range(writes):
        channel, left = in_folder.sibling(str(allowed)), iter(range(allowed))

        def fchmod(descriptor, mode, left=left):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            patch.setattr(files.os, "fchmod", fchmod)
            assert "No space left" in upload(channel, built, status=5)
        channel.assert_sound()
        assert not any(name.endswith(".partial") for name in channel.names())
        upload(channel, built)
        assert channel.hashes == built.hashes


def test_a_really_full_disk_leaves_a_sound_channel(tmp_path):
    """The small disk exists only in a mount namespace of its own."""
    (disk := tmp_path / "disk").mkdir()
    mount = ["unshare", "-rm", "sh", "-ec", 'mount -t tmpfs -o size=1m small "$0"; "$@"', disk]
    if subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("this machine gives users no mount namespace")
    earlier, built = (
        Built(tmp_path / "0", CPU, version="0.9"),
        Built(tmp_path / "1", GPU, size=99_000),
    )
    script = """
        "$@" --output 0 --to disk/channel
        head -c 800000 /dev/zero > disk/filler
        "$@" --output 1 --to disk/channel || echo "status $?"
        cp -r disk/channel full
        rm disk/filler
        "$@" --output 1 --to disk/channel
        cp -r disk/channel freed
    """
    command = [*mount, "sh", "-ec", script, "sh", *DRIVER, "upload"]
    done = subprocess.run(
        command, cwd=tmp_path, env=DRIVER_ENVIRONMENT, capture_output=True, text=True
    )
    assert "status 5" in done.stdout and "No space left" in done.stderr, done.stderr
    full, freed = InFolder(tmp_path / "full"), InFolder(tmp_path / "freed")
    assert full.install("app", tmp_path / "user") == set(map(stem, earlier.files))
    assert full.hashes == earlier.hashes and freed.hashes == earlier.hashes | built.hashes
    full.assert_sound()
    freed.assert_sound()


@pytest.mark.slow
def test_wheels_killed_at_any_moment_are_listed_only_once_whole(in_folder, start, upload, tmp_path):
    earlier = Wheelhouse(tmp_path / "earlier", "cpu", version="0.0.9")
    house = Wheelhouse(tmp_path / "new", "cpu", "cuda129")
    upload(in_folder, earlier)
    _, moments = finish(*start("upload", "--output", house.root, "--to", in_folder))
    counts = set()
    for moment in range(moments // 3, moments, 4):
        upload(channel := in_folder.sibling(f"killed-{moment}"), earlier)
        arguments = "upload", "--output", house.root, "--to", channel
        assert finish(*start(*arguments, moment=moment))[0] == -signal.SIGKILL
        assert listed(channel).items() >= earlier.hashes.items()
        counts.add(len(listed(channel)))
        upload(channel, house)
        assert listed(channel) == earlier.hashes | house.hashes
        assert channel.names() == in_folder.names()
    assert counts == {1, 2, 3}


@pytest.mark.parametrize(
    "place", ["in_folder", pytest.param("bucket", marks=pytest.mark.slow)], indirect=True
)
def test_publishers_of_wheels_at_once_lose_nothing(place, start, processes, tmp_path):
    houses = [Wheelhouse(tmp_path / str(n), f"cuda12{n % 2}", version=f"1.{n}") for n in range(3)]
    rivals = [Wheelhouse(tmp_path / one, "cpu", "cuda120", content=one) for one in "ab"]
    barrier = processes.Barrier(len(houses + rivals))
    commands = [("upload", "--output", one.root, "--to", place) for one in rivals + houses]
    statuses = [finish(*one)[0] for one in [start(*one, barrier=barrier) for one in commands]]
    assert statuses in ([0, 5, 0, 0, 0], [5, 0, 0, 0, 0])
    winners = [rivals[statuses.index(0)], *houses]
    assert listed(place) == {file: sha for one in winners for file, sha in one.hashes.items()}
