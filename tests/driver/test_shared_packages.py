"""A channel whose variants share one apex, on top of a release in which each had its own."""

import pytest

from apex_channel.channel import outputs
from apex_channel.channel.catalog import make_entry, top
from apex_channel.channel.forecast import in_order
from apex_channel.channel.targets import parse_target
from apex_channel.net.solver import Solver
from apex_channel.testing.releases import Releases
from apex_channel.util.layout import Output
from bare_channels import publish
from publishing import InFolder, pack, sha, stem

DIGEST = "h0123abcd"


def earlier(toolkit, minor):
    """Each file, with its requirements and constraints."""
    tag = f"pytorch{minor.replace('.', '')}"
    return {
        f"linux-64/libapex-torch-0.1.0-{tag}_{DIGEST}_0.conda": ([], []),
        f"noarch/extra-0.1.0-{DIGEST}_0.conda": ([], ["apex ==0.1.0"]),
        f"noarch/apex-0.1.0-{toolkit}_{tag}_{DIGEST}_0.conda": (
            [f"libapex-torch ==0.1.0 {tag}_*"],
            [],
        ),
    }


def later(toolkit, minor):
    tag = f"pytorch{minor.replace('.', '')}"
    return {
        f"linux-64/libapex-torch-0.2.0-{DIGEST}_0.conda": ([], []),
        f"linux-64/libapex-upgrade-0.2.0-{DIGEST}_0.conda": (["pytorch"], []),
        f"linux-64/libapex-upgrade-0.2.0-{DIGEST}_1.conda": ([], ["libapex-torch >=0.2"]),
        f"noarch/extra-0.2.0-{DIGEST}_0.conda": ([], ["apex ==0.2.0"]),
        f"noarch/apex-0.2.0-{toolkit}_{DIGEST}_0.conda": (
            ["libapex-torch", f"libapex-upgrade ==0.2.0 {DIGEST}_*"],
            [],
        ),
        f"noarch/apex-pytorch-0.2.0-{toolkit}_{tag}_{DIGEST}_0.conda": (
            [f"apex ==0.2.0 {toolkit}_*"],
            [],
        ),
    }


RELEASES = {
    earlier: [("cpu", "2.5"), ("cpu", "2.10")],
    later: [("cpu", "2.1"), ("cpu", "2.10"), ("cuda129", "2.10")],
}
# The files of each variant's latest build.
LATEST = {
    f"{toolkit}-pytorch{minor}": list(release(toolkit, minor))
    for release, pairs in RELEASES.items()
    for toolkit, minor in pairs
}


def write_output(root, release):
    """Returns its packages."""
    output, packages = Output(root), {}
    for toolkit, minor in RELEASES[release]:
        files = release(toolkit, minor)
        for file, (depends, constrains) in files.items():
            packages[file] = path = output.packages / DIGEST[1:] / file
            path.parent.mkdir(parents=True, exist_ok=True)
            number = int(stem(file).rpartition("_")[2])
            path.write_bytes(pack(file, depends, constrains=constrains, build_number=number))
        hashes = {file: sha(packages[file].read_bytes()) for file in files}
        outputs.write_record(output, make_entry(f"{toolkit}-pytorch{minor}", hashes))
    return packages


@pytest.fixture(params=["with a catalog", "with none"])
def channel(request, in_folder, upload, tmp_path):
    for release in RELEASES:
        packages = write_output(tmp_path / release.__name__, release)
        if request.param == "with none":
            publish(packages, in_folder.root)
        else:
            upload(in_folder, "--output", tmp_path / release.__name__)
    return in_folder


@pytest.fixture
def promoted(channel, driver, tmp_path):
    def promote(*words):
        copy = InFolder(tmp_path / f"copy{''.join(words)}")
        driver("promote", "--from", channel, "--to", copy, *words)
        entries = copy.catalog["variants"]
        assert len({entry["id"] for entry in entries}) == len(entries)
        return {entry["id"]: set(entry["packages"]) for entry in entries}

    return promote


def verified(channel):
    """The packages that verify asks for, by variant."""
    releases = Releases(parse_target(channel.target), Solver()).all()
    return {
        one.variant.id: [record.file_name for record in [*one.packages, *one.add_ons]]
        for one in releases
    }


def test_promote_takes_the_latest_release_of_each_variant_or_the_one_asked_for(promoted):
    assert promoted() == {variant: set(files) for variant, files in LATEST.items()}
    assert promoted("--version", "0.1.0") == {
        f"{toolkit}-pytorch{minor}": set(earlier(toolkit, minor))
        for toolkit, minor in RELEASES[earlier]
    }


def test_verify_takes_the_latest_release_of_each_variant_with_its_add_on(channel):
    names = {one: [file.partition("/")[2] for file in files] for one, files in LATEST.items()}
    assert verified(channel) == {
        variant: [files[-1], *(file for file in files if file.startswith("extra"))]
        for variant, files in names.items()
    }


def test_yanking_apex_takes_all_its_variants_and_the_earlier_release_returns(
    channel, driver, promoted
):
    before = channel.hashes
    out = driver("yank", "--channel", channel, "apex-0.2.0-cpu_*")
    gone = before.keys() - channel.hashes.keys()
    assert gone == {*LATEST["cpu-pytorch2.1"][-2:], LATEST["cpu-pytorch2.10"][-1]}
    assert out.count("which needs a yanked package") == 2
    assert verified(channel)["cpu-pytorch2.10"][0].startswith("apex-0.1.0-")
    assert promoted()["cpu-pytorch2.10"] == set(earlier("cpu", "2.10"))
    driver("yank", "--channel", channel, "--undo", "apex-0.2.0-cpu_*")
    assert channel.hashes == before


def test_yanking_one_variant_leaves_apex_to_the_others(channel, driver, promoted):
    before = channel.hashes
    driver("yank", "--channel", channel, file := LATEST["cpu-pytorch2.1"][-1])
    assert before.keys() - channel.hashes.keys() == {file}
    assert promoted().keys() == LATEST.keys() - {"cpu-pytorch2.1"}


def test_the_builds_of_apex_are_sent_together_after_all_that_they_need():
    entries = [
        make_entry("cpu", dict.fromkeys(["host", "apex cpu", "pair cpu"], "")),
        make_entry("cuda", dict.fromkeys(["kernels", "host", "apex cuda", "pair cuda"], "")),
    ]
    order = list(in_order(entries))
    assert order[2:] == ["apex cpu", "apex cuda", *map(top, entries)]
