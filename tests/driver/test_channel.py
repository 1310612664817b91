import errno
import io
import json
import os
import stat
import tarfile

import pytest
import zstandard

from apex_channel.channel.backends import folder as channel_module
from apex_channel.util.errors import PublishError
from apex_channel.util.files import copy_atomically, sha256
from bare_channels import publish


@pytest.fixture
def channel(tmp_path):
    return tmp_path / "new" / "apex-channel"


@pytest.fixture
def package(tmp_path):
    def make(name, subdir, licence="MIT"):
        fields = {"name": name, "version": "1", "build": "0", "build_number": 0}
        data = json.dumps({**fields, "subdir": subdir, "license": licence}).encode()
        member = tarfile.TarInfo("info/index.json")
        member.size = len(data)
        path = tmp_path / f"{name}-{licence}"
        with tarfile.open(path, "w:bz2") as archive:
            archive.addfile(member, io.BytesIO(data))
        path.chmod(0o600)
        return {f"{subdir}/{name}-1-0.tar.bz2": path}

    return make


def hashes(channel):
    return {
        f"{index.parent.name}/{name}": record["sha256"]
        for index in channel.glob("*/repodata.json")
        for name, record in json.loads(index.read_text())["packages"].items()
    }


def test_everything_is_readable_by_others_under_a_private_umask(channel, package):
    previous = os.umask(0o077)
    try:
        publish(package("lib", "linux-64") | package("app", "noarch"), channel)
    finally:
        assert os.umask(previous) == 0o077
    assert len(hashes(channel)) == 2
    for path in [channel.parent, channel, *channel.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o755 if path.is_dir() else 0o644), path


def test_the_same_bytes_are_skipped_and_earlier_packages_stay(channel, package):
    lib = package("lib", "linux-64")
    publish(lib, channel)
    inode = (channel / next(iter(lib))).stat().st_ino
    both = lib | package("app", "noarch")
    publish(both, channel)
    assert (channel / next(iter(lib))).stat().st_ino == inode
    assert hashes(channel) == {name: sha256(path) for name, path in both.items()}


def test_other_bytes_under_a_published_name_are_refused_before_any_write(channel, package):
    publish(package("app", "noarch"), channel)
    before = {path: sha256(path) for path in channel.rglob("*") if path.is_file()}
    with pytest.raises(PublishError, match=r"app-1-0\.tar\.bz2 is already published"):
        publish(package("lib", "linux-64") | package("app", "noarch", "BSD"), channel)
    assert {path: sha256(path) for path in channel.rglob("*") if path.is_file()} == before


def test_a_full_disk_indexes_nothing_and_a_second_run_completes(channel, package, monkeypatch):
    def copy_only_the_first(source, target):
        if target.parent.name == "noarch":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        copy_atomically(source, target)

    both = package("lib", "linux-64") | package("app", "noarch")
    with monkeypatch.context() as patch:
        patch.setattr(channel_module, "copy_atomically", copy_only_the_first)
        with pytest.raises(PublishError, match="No space left"):
            publish(both, channel)
    assert hashes(channel) == {}
    publish(both, channel)
    assert hashes(channel).keys() == both.keys()


def test_a_damaged_package_in_the_channel_is_named(channel, package):
    publish(package("lib", "linux-64"), channel)
    (channel / "noarch" / "torn-1-0.conda").write_bytes(b"PK")
    with pytest.raises(PublishError, match=r"torn-1-0\.conda"):
        publish(package("app", "noarch"), channel)


def test_no_stale_index_outlives_a_publication(channel, package):
    both = package("lib", "linux-64") | package("app", "noarch")
    publish(both, channel)
    for form in ("zst", "bz2"):
        (channel / f"noarch/repodata.json.{form}").write_bytes(b"written by another tool")
    (channel / "noarch/app-1-0.tar.bz2").unlink()
    publish({}, channel)
    assert list(hashes(channel)) == ["linux-64/lib-1-0.tar.bz2"]
    plain, compressed = sorted((channel / "noarch").iterdir())
    assert (plain.name, compressed.name) == ("repodata.json", "repodata.json.zst")
    assert zstandard.decompress(compressed.read_bytes()) == plain.read_bytes()
