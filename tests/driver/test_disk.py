import os
import shutil

import pytest

from apex_channel.build.disk import EXPANSION, PackageCache
from apex_channel.util.errors import UnavailableError

SIZE = 3 * 2**18
DOWNLOAD = SIZE // EXPANSION
NAMES = ["running", "soon", "late", "never"]


def fill(folder):
    for name in NAMES:
        (folder / "pkgs" / name).mkdir(parents=True)
        (folder / "pkgs" / name / "library").write_bytes(os.urandom(SIZE))


@pytest.mark.parametrize(
    ("is_own", "room", "kept"),
    [(True, 5, 4), (True, 4, 3), (True, 3, 2), (True, 0, 1), (False, 0, 4)],
)
def test_what_is_needed_last_is_evicted_first_and_never_from_a_users_cache(
    tmp_path, is_own, room, kept
):
    fill(tmp_path)
    cache = PackageCache(tmp_path, is_own, budget=(room + 0.5) * SIZE)
    later = [{"soon": DOWNLOAD}, {"late": DOWNLOAD, "soon": DOWNLOAD}]
    cache.expect({"running": DOWNLOAD, "coming": DOWNLOAD}, later)
    cache.make_room()
    assert {path.name for path in (tmp_path / "pkgs").iterdir() if path.is_dir()} == {*NAMES[:kept]}


def test_too_little_disk_is_reported_before_the_work(tmp_path):
    free = shutil.disk_usage(tmp_path).free
    steps = [{f"package{number}": free // EXPANSION // 4} for number in range(8)]
    own = PackageCache(tmp_path, is_own=True, budget=10 * free)
    own.reserve(steps, tmp_path)
    assert own.holds(steps[0])
    assert not own.holds({"all": free // EXPANSION})
    with pytest.raises(UnavailableError, match=r"too little disk: .* --only"):
        own.reserve([{"huge": free}], tmp_path)
    with pytest.raises(UnavailableError, match="too little disk"):
        PackageCache(tmp_path, is_own=False).reserve(steps, tmp_path)


def test_clean_removes_only_what_runs_left(toy):
    gone = ["packages/0123abcd/a", "package-cache/pkgs/a", "compiler-cache/a", ".work/killed/a"]
    kept = ["apex-channel/noarch/a", "logs/a", "passed/a", "packages/mine/a", "notes", ".lock"]
    for name in gone + kept:
        toy.write(f"output/{name}", "text")
    assert "Freed" in toy.run("clean", XDG_CACHE_HOME=str(toy.root / "cache"))
    assert [name for name in gone + kept if (toy.output / name).exists()] == kept


def test_clean_refuses_a_folder_that_is_no_output(toy):
    toy.write("package-cache/mine", "text")
    assert "nothing was removed" in toy.run("clean", "--output", ".", status=2)
    assert (toy.root / "package-cache/mine").exists()


def test_a_channel_cannot_lie_where_clean_would_remove_it(toy):
    assert "temporary files" in toy.run("build-all", "--to", "output/package-cache/a", status=2)
