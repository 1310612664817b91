import json
import os
import shutil
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apex_channel.channel import outputs
from apex_channel.channel.targets import parse_target
from apex_channel.util.errors import InputError
from publishing import Built, InFolder, pack, sha, stem
from toy import CPU, GPU


@pytest.mark.parametrize("extension", [".conda", ".tar.bz2"])
def test_tested_variants_are_published_and_install(place, upload, tmp_path, extension):
    built = Built(tmp_path / "out", CPU, GPU, extension=extension)
    sent = [line[5:] for line in upload(place, built).splitlines() if line.startswith("sent ")]
    assert [file.partition("/")[0] for file in sent] == ["linux-64"] * 2 + ["noarch"] * 2
    assert place.hashes == built.hashes
    place.assert_sound()
    wanted = {stem(built.file(start)) for start in ("kernel", "glue", "app-1.0-cuda")}
    assert place.install("app=*=cuda*", tmp_path) == wanted


def test_a_second_upload_changes_nothing(place, built, upload):
    upload(place, built)
    before = place.snapshot()
    assert upload(place, built).count("is there already") == 4
    assert place.snapshot() == before


def test_a_dry_run_names_what_would_go_and_writes_nothing(place, built, upload):
    assert upload(place, built, "--dry-run").count("would send") == 4
    assert not place.names()
    upload(place, built, "--only", "cpu*")
    before = place.snapshot()
    printed = upload(place, built, "--dry-run")
    assert f"would send {built.file('kernel')}" in printed
    assert f"skip {built.file('glue')}" in printed
    assert place.snapshot() == before


@pytest.mark.parametrize("option", [[], ["--dry-run"]])
def test_other_bytes_under_a_published_name_are_refused(place, upload, tmp_path, option):
    upload(place, Built(tmp_path / "first", CPU))
    before = place.snapshot()
    again = Built(tmp_path / "again", GPU, seed=1)
    assert f"{again.file('glue')} is already published" in upload(place, again, *option, status=5)
    assert place.snapshot() == before


def test_a_file_from_another_tool_is_compared_by_its_bytes(place, built, upload):
    glue, kernel = built.file("glue"), built.file("kernel")
    place.put(glue, built.files[glue].read_bytes())
    place.put(kernel, b"other")
    assert "never overwritten" in upload(place, built, status=5)
    place.delete(kernel)
    assert f"skip {glue}" in upload(place, built)
    assert place.hashes == built.hashes


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data[:99] + b"\xff" + data[100:], lambda _: b""]
)
def test_a_truncated_or_altered_package_is_refused(in_folder, built, upload, damage):
    path = built.files[built.file("app-1.0-cuda")]
    path.write_bytes(damage(path.read_bytes()))
    assert f"{path.name} is not the file that was tested" in upload(in_folder, built, status=5)
    assert not in_folder.root.exists()


def test_only_takes_a_toolkits_name(in_folder, built, upload):
    upload(in_folder, built, "--only", "cuda129")
    assert [one["id"] for one in in_folder.catalog["variants"]] == [GPU]


def test_a_package_without_a_record_stays_behind(in_folder, built, upload):
    outputs.record_path(built.output, GPU).unlink()
    upload(in_folder, built)
    assert in_folder.hashes.keys() == {built.file("glue"), built.file("app-1.0-cpu")}
    assert "matches no variant" in upload(in_folder, built, "--only", GPU, status=2)


@pytest.mark.parametrize(
    ("old", "new", "status", "message"),
    [
        ("noarch/app", "../../app", 2, "is damaged"),
        ('"passed": true', '"passed": false', 2, "is damaged"),
        ("}\n", "", 2, "is damaged"),
        ('"format": 1', '"format": 2', 5, "from a later driver"),
    ],
)
def test_a_bad_record_is_named(in_folder, built, upload, old, new, status, message):
    path = outputs.record_path(built.output, CPU)
    path.write_text(path.read_text().replace(old, new))
    printed = upload(in_folder, built, status=status)
    assert message in printed and path.name in printed
    assert not in_folder.root.exists()


def test_a_record_may_have_a_byte_order_mark_and_crlf(in_folder, built, upload):
    path = outputs.record_path(built.output, CPU)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    upload(in_folder, built)
    assert in_folder.hashes == built.hashes


def test_mistaken_folders_are_refused(in_folder, built, upload, tmp_path):
    assert "Check --output" in upload(in_folder, Built(tmp_path / "typo"), status=2)
    (tmp_path / "empty").mkdir()
    assert "nothing to upload" in upload(in_folder, Built(tmp_path / "empty"), status=2)
    assert "would hold the output folder" in upload(tmp_path, built, status=2)
    shutil.rmtree(built.output.packages)
    assert "Copy packages/ along" in upload(in_folder, built, status=5)


def test_shards_merge_and_an_idle_one_does_no_harm(place, built, upload, tmp_path):
    (tmp_path / "idle").mkdir()
    shards = Built(tmp_path / "1", CPU), Built(tmp_path / "idle"), Built(tmp_path / "2", GPU)
    upload(place, *shards)
    assert place.hashes == built.hashes


@pytest.mark.parametrize("step", [1, -1])
def test_of_two_builds_of_one_package_that_tested_on_a_gpu_wins(in_folder, upload, tmp_path, step):
    cpu, gpu = Built(tmp_path / "1", CPU), Built(tmp_path / "2", GPU, seed=1, gpu="H100")
    assert f"{CPU} was tested with another build" in upload(in_folder, *[cpu, gpu][::step])
    assert in_folder.hashes == cpu.hashes | gpu.hashes
    glue = cpu.file("glue")
    recorded = {one["id"]: one["tested_with"] for one in in_folder.catalog["variants"]}
    assert recorded == {CPU: {glue: cpu.hashes[glue]}, GPU: {}}


def test_of_two_builds_of_one_variant_the_published_one_wins(in_folder, upload, tmp_path):
    first, again = Built(tmp_path / "1", GPU), Built(tmp_path / "2", GPU, seed=1, gpu="H100")
    upload(in_folder, first)
    before = in_folder.snapshot()
    upload(in_folder, again, first)
    assert in_folder.snapshot() == before


def test_two_builds_whose_name_holds_no_digest_are_refused(in_folder, upload, tmp_path):
    one, other = Built(tmp_path / "1", CPU), Built(tmp_path / "2", GPU, seed=1)
    other.files[other.file("glue")].parents[1].rename(other.output.packages / "0123abcd")
    assert "hold different builds of linux-64/glue" in upload(in_folder, one, other, status=5)


def modes(root):
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in root.rglob("*")}


@pytest.fixture
def private_umask():
    previous = os.umask(0o077)
    yield
    os.umask(previous)


@pytest.mark.usefixtures("private_umask")
def test_others_can_read_everything_under_a_private_umask(in_folder, built, upload):
    upload(in_folder, built)
    assert modes(in_folder.root.parent) == {(True, 0o755), (False, 0o644)}


@pytest.mark.usefixtures("private_umask")
def test_a_groups_folder_stays_writable_for_the_group(in_folder, built, upload):
    in_folder.root.parent.mkdir()
    in_folder.root.parent.chmod(0o2775)
    upload(in_folder, built)
    assert {mode for is_dir, mode in modes(in_folder.root.parent) if is_dir} == {0o2775}
    assert stat.S_IMODE((in_folder.root / ".lock").stat().st_mode) == 0o664


def test_what_a_killed_run_left_neither_blocks_nor_stays(in_folder, built, upload):
    for name in (".lock", ".abc.partial", "noarch/.abc.partial"):
        in_folder.put(name, b"left")
    upload(in_folder, built)
    assert [name for name in in_folder.names() if "partial" in name] == []


def test_no_listed_package_is_read_again(place, built, upload, tmp_path):
    upload(place, built)
    for file in built.files:
        place.put(file, b"cannot be indexed")
    later = Built(tmp_path / "later", CPU, GPU, version="2.0")
    upload(place, later)
    assert place.hashes == built.hashes | later.hashes


def test_a_lost_index_is_rebuilt_and_a_deleted_package_leaves_it(place, built, upload, tmp_path):
    upload(place, built)
    place.put("linux-64/repodata.json", b'{"packages": ')
    place.delete(gone := built.file("app-1.0-cuda"))
    upload(place, built, "--only", CPU)
    assert place.hashes.keys() == built.files.keys() - {gone}
    place.assert_sound()


def test_a_stray_package_in_a_bucket_is_not_indexed(bucket, built, upload):
    bucket.put("noarch/stray-1-0.conda", pack("noarch/stray-1-0.conda"))
    upload(bucket, built)
    assert bucket.hashes == built.hashes


@pytest.mark.parametrize(
    ("catalog", "message"),
    [(b'{"format": 2}', "from a later driver"), (b'{"format": 1, "variants": [{}]', "is damaged")],
)
def test_a_catalog_that_cannot_be_read_stops_everything(in_folder, built, upload, catalog, message):
    in_folder.put("apex-channel.json", catalog)
    assert message in upload(in_folder, built, status=5)
    assert in_folder.snapshot() == {"apex-channel.json": catalog}


def test_a_catalog_of_format_1_opens_and_keeps_unknown_fields(in_folder, built, upload):
    good, bad = "noarch/app-0.9-cpu_2.9_0.conda", "noarch/app-0.8-cpu_2.9_0.conda"
    for file in (good, bad):
        in_folder.put(file, pack(file))
    counts = {"passed": 7, "failed": 0, "skipped": 0}
    trial = {"by": "verify", "python": "3.12", "gpu": "Old GPU", "date": "2026-01-01T00:00:00Z"}
    trial |= {"passed": True, "tests": counts, "gpu_tests": counts, "later": 1}
    entry = {"id": "cpu-pytorch2.9", "packages": {good: sha(pack(good))}, "trials": [trial]}
    entry |= {"tested_with": {}, "later": 2}
    yank = {"state": "yanked", "date": "2026-01-01T00:00:00Z", "reason": "slow", "later": 3}
    yank["record"] = {"name": "app", "version": "0.8", "build": "cpu_2.9_0"}
    catalog = {"format": 1, "variants": [entry], "yanks": {bad: yank}, "later": 4}
    in_folder.put("apex-channel.json", json.dumps(catalog).encode())
    upload(in_folder, built)
    assert in_folder.hashes.keys() == {good, *built.files}
    assert in_folder.catalog | {"variants": in_folder.catalog["variants"][:1]} == catalog
    assert b"tested on Old GPU" in in_folder.get("index.html")


def test_an_output_folder_with_only_a_report_and_a_channel_uploads(in_folder, built, upload):
    upload(InFolder(built.output.channel), built)
    counts = {"passed": 5, "failed": 0, "skipped": 0}
    variants = [
        {
            "id": entry["id"],
            "result": "published" if entry["id"] == CPU else "test failed",
            "packages": [{"file": file, "sha256": one} for file, one in entry["packages"].items()],
            "checks": [{"python": "3.12", "tests": counts, "gpu_tests": counts}],
        }
        for entry in outputs.tested_entries(built.output)
    ]
    built.output.report.write_text(json.dumps({"format": 1, "variants": variants}))
    shutil.rmtree(built.output.passes)
    shutil.rmtree(built.output.packages)
    upload(in_folder, built)
    assert in_folder.hashes.keys() == {built.file("glue"), built.file("app-1.0-cpu")}
    assert in_folder.catalog["variants"][0]["trials"][0]["tests"] == counts


@pytest.mark.parametrize(
    ("text", "kind", "url", "api"),
    [
        ("file:///a%20b/c/", "folder", "file:///a%20b/c", ""),
        ("S3://bucket/a/b/\n", "s3", "s3://bucket/a/b", ""),
        ("https://host.test/c/", "web", "https://host.test/c", ""),
        (
            "anaconda://own.host.test/me/label/rc",
            "anaconda",
            "https://own.host.test/conda/me/label/rc",
            "/api",
        ),
        ("anaconda://host.test/me", "anaconda", "https://conda.host.test/me", "//api.host.test"),
        ("anaconda+http://host.test/me/main", "anaconda", "http://host.test/conda/me", "/api"),
        ("prefix://host.test/channels/c", "prefix", "https://host.test/c", "host.test"),
        ("quetz://host.test/base/get/c", "quetz", "https://host.test/base/get/c", "/base"),
        ("artifactory://host.test/base/c", "artifactory", "https://host.test/base/c", "/base"),
    ],
)
def test_targets(text, kind, url, api):
    target = parse_target(text)
    assert (target.kind, target.url) == (kind, url) and target.api.endswith(api)


@pytest.mark.parametrize(
    "text",
    [
        "https://me:planted@host.test/c",
        "quetz://host.test/t/planted/get/c",
        "s3://bucket/c?key=planted",
        "s3://key:planted/x@bucket/c",
        "s3:/planted",
        "gs://planted/c",
        "quetz://host.test:planted/c",
        "artifactory://host.test/planted/../c",
        "anaconda://host.test/me/planted/x/y",
    ],
)
def test_a_bad_target_is_refused_and_not_repeated(built, upload, text):
    assert "planted" not in upload(text, built, status=2)


@given(st.sampled_from(["s3", "https", "quetz", "anaconda"]), st.text("a/:@.[]%t 1\n", max_size=12))
def test_any_url_gives_a_plain_target_or_a_clear_error(scheme, rest):
    try:
        target = parse_target(f"{scheme}://{rest}")
    except InputError:
        return
    assert target.host and not set(target.url + target.name) & set("@ \n")
