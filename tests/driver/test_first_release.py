"""What release 0.1.0 stored still opens whole.

stored_by_0.1/ holds the records of its `build-all` for two variants. The packages are made here,
so the records get their hashes.
"""

import json
import shutil
from pathlib import Path

import pytest

from publishing import InFolder, pack, sha
from toy import CPU, GPU, indexed

STORED = Path(__file__).with_name("stored_by_0.1")
COUNTS = {"passed": 1583, "failed": 0, "skipped": 1495}


@pytest.fixture
def output(tmp_path):
    root = shutil.copytree(STORED, tmp_path / "output")
    for file, record in indexed(root / "apex-channel").items():
        fields = {key: record.get(key, []) for key in ("constrains", "build_number")}
        data = pack(file, record["depends"], **fields)
        (root / "apex-channel" / file).write_bytes(data)
        for path in root.rglob("*.json"):
            path.write_text(path.read_text().replace(record["sha256"], sha(data)))
    return root


def variants(channel):
    return {entry["id"]: entry for entry in channel.catalog["variants"]}


def test_its_channel_is_promoted_yanked_from_and_added_to(output, driver, upload, built, tmp_path):
    channel, copy = InFolder(output / "apex-channel"), InFolder(tmp_path / "copy")
    entries, hashes = variants(channel), channel.hashes
    assert entries.keys() == {CPU, GPU}
    driver("promote", "--from", channel, "--to", copy)
    assert variants(copy) == entries and copy.hashes == hashes

    driver("yank", "--channel", channel, "libapex-0.1.0-*", "--force")
    gone = hashes.keys() - channel.hashes.keys()
    assert len(gone) == 2 and all("cuda129" in file for file in gone)
    driver("yank", "--channel", channel, "--undo", "libapex-0.1.0-*")
    assert channel.hashes == hashes

    upload(channel, built)
    assert channel.hashes.items() > hashes.items()
    assert all(entry in channel.catalog["variants"] for entry in entries.values())


@pytest.mark.parametrize("has_records", [True, False], ids=["its records", "its report alone"])
def test_its_output_folder_is_uploaded(output, in_folder, upload, has_records):
    if not has_records:
        shutil.rmtree(output / "passed")
    upload(in_folder, "--output", output)
    assert in_folder.hashes == InFolder(output / "apex-channel").hashes
    trials = {name: entry["trials"] for name, entry in variants(in_folder).items()}
    assert {name: [one["tests"] for one in some] for name, some in trials.items()} == {
        CPU: [COUNTS],
        GPU: [COUNTS],
    }


def test_its_record_of_a_pass_is_reused(toy):
    toy.run("build-all", "--only", CPU)
    (path,), (stored,) = (root.glob("passed/*.json") for root in (toy.output, STORED))
    record, own = json.loads(stored.read_text()), json.loads(path.read_text())
    record["time"], record["value"]["packages"] = own["time"], own["value"]["packages"]
    path.write_text(json.dumps(record))
    toy.run("build-all", "--only", CPU)
    (check,) = toy.report()[CPU]["checks"]
    assert check["reused"] and check["tests"] == COUNTS
