"""A channel that serves two platforms, whose noarch packages each pin one platform's libraries."""

import asyncio
import json

import pytest
import rattler

import hosts
from apex_channel.channel import outputs
from apex_channel.channel.catalog import EMULATED, Catalog, make_entry, make_trial
from apex_channel.channel.wheels import REPLACED, Wheel, id_of, preferred
from apex_channel.util.junit import Tally
from apex_channel.util.platforms import ARM, SUFFIXES, X86
from publishing import Built, pack, sha

NUMBERS = {"cpu": 0, "cuda129": 229}


class Release(Built):
    """With the real recipes' names and ranks. Arm's digests are all a, and x86-64's all b."""

    def __init__(self, root, platform, version, *toolkits, time=1, by="build-all"):
        super().__init__(root / f"{platform}-{version}-{'-'.join(toolkits)}")
        digest = "h" + ("a" if platform == ARM else "b") * 8
        for toolkit in toolkits:
            own, hashes = f"{toolkit}_{digest}", {}
            packages = {
                f"{platform}/libapex-cpu-{version}-{digest}_0": [],
                f"noarch/apex-{version}-{own}_{NUMBERS[toolkit]}": [
                    f"libapex-cpu =={version} {digest}_*"
                ],
                f"noarch/apex-pytorch-{version}-{toolkit}_pytorch210_{digest}_0": [
                    f"apex =={version} {own}_*"
                ],
            }
            for name, depends in packages.items():
                fields = {"build_number": int(name.rpartition("_")[2])}
                data = pack(f"{name}.conda", depends, timestamp=1_800_000_000_000 + time, **fields)
                path = self.output.packages / digest[1:] / f"{name}.conda"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
                hashes[f"{name}.conda"] = sha(data)
            variant = f"{toolkit}-pytorch2.10{SUFFIXES[platform]}"
            trial = make_trial(by, "3.13", None, "2026-01-02T03:04:05Z", Tally(), True)
            outputs.write_record(self.output, make_entry(variant, hashes, [trial]))


def solved(channel, platform):
    """What a real solver gives for `apex`."""
    source = rattler.Channel(channel.root.as_uri())
    indexes = [
        rattler.SparseRepoData(source, subdir, channel.root / subdir / "repodata.json")
        for subdir in (platform, "noarch")
    ]
    records = asyncio.run(rattler.solve_with_sparse_repodata(["apex"], indexes))
    return next(f"{one.version}-{one.build}" for one in records if one.name.normalized == "apex")


@pytest.fixture
def both(in_folder, upload, tmp_path):
    upload(in_folder, *(Release(tmp_path, one, "0.2", "cpu", "cuda129") for one in (X86, ARM)))
    return in_folder


def test_each_platform_gets_its_own_builds_and_keeps_them_when_the_other_moves_on(
    both, upload, tmp_path
):
    assert solved(both, X86) == "0.2-cuda129_hbbbbbbbb_229"
    assert solved(both, ARM) == "0.2-cuda129_haaaaaaaa_229"
    upload(both, Release(tmp_path, X86, "0.3", "cpu", "cuda129"))
    assert solved(both, X86) == "0.3-cuda129_hbbbbbbbb_229"
    assert solved(both, ARM) == "0.2-cuda129_haaaaaaaa_229"


def test_one_platforms_cuda_build_does_not_make_up_for_the_others(both, upload, tmp_path):
    new = Release(tmp_path, X86, "0.3", "cpu", "cuda129"), Release(tmp_path, ARM, "0.3", "cpu")
    printed = upload(both, *new, status=5)
    assert "on linux-aarch64, apex on a CUDA 12 driver gets apex-0.3-cpu_ha" in printed
    assert "hbbbbbbbb" not in printed


def test_a_cpu_release_for_arm_takes_no_gpu_from_x86_64(in_folder, upload, tmp_path):
    upload(in_folder, Release(tmp_path, X86, "0.2", "cuda129"))
    assert "GPU" not in upload(in_folder, Release(tmp_path, ARM, "0.3", "cpu"))
    assert solved(in_folder, X86).startswith("0.2-cuda129")


def test_a_yank_strands_only_its_own_platform(both, driver):
    driver("yank", "--channel", both, "linux-aarch64/*", "--force")
    left = both.indexed()
    assert len(left) == 5 and all("hbbbbbbbb" in file for file in left)
    driver("yank", "--channel", both, "linux-aarch64/*", "--undo")
    assert solved(both, ARM) == "0.2-cuda129_haaaaaaaa_229"


def test_a_server_takes_the_earlier_built_platform_second_and_promotes_each_apart(
    stranger, monkeypatch, in_folder, upload, driver, tmp_path
):
    with hosts.Anaconda().running() as host:
        monkeypatch.setenv(host.variable, hosts.TOKEN)
        upload(host, Release(tmp_path, X86, "0.2", "cpu", time=9))
        upload(host, Release(tmp_path, ARM, "0.2", "cpu"))
        driver("promote", "--from", host, "--to", in_folder, "--only", "cpu-aarch64")
    (entry,) = in_folder.catalog["variants"]
    assert entry["id"] == "cpu-pytorch2.10-aarch64"
    assert len(entry["packages"]) == 3 and all("haaaaaaaa" in one for one in entry["packages"])


def test_the_page_has_a_column_for_arm_and_says_what_was_emulated(in_folder, upload, tmp_path):
    releases = (
        Release(tmp_path, X86, "0.2", "cpu"),
        Release(tmp_path, ARM, "0.2", "cpu", by=EMULATED),
    )
    upload(in_folder, *releases)
    page = in_folder.get("index.html").decode()
    assert '<th scope="col">cpu</th><th scope="col">cpu-aarch64</th>' in page
    assert page.count("<td>2.10</td>") == 1 and page.count("run only under qemu") == 1


def test_a_wheel_replaces_only_those_of_its_platform():
    def named(tag, machine):
        return f"wheels/cpu/apex-0.2+cpu-{tag}-py3-none-manylinux_2_17_{machine}.whl"

    catalog, wheel = Catalog.infer({}), Wheel(sha256="", requires_python="", tests=[], yanked=None)
    for file in (named(3, "x86_64"), named(2, "aarch64"), named(1, "aarch64")):
        catalog.add_wheels([(file, wheel)])
    assert catalog.hidden() == {named(2, "aarch64"): REPLACED}
    current = preferred(json.loads(catalog.encode())["wheels"])
    assert list(map(id_of, current)) == ["cpu-wheel", "cpu-wheel-aarch64"]
