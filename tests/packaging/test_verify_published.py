"""verify on what upload has published, in a folder and on a real S3 server."""

import pytest

import hosts
from loopback import serve_folder
from publishing import SECRET, Built, s3_variables
from shipping import SUITE, ship
from toy import CPU, GPU, Toy

pytestmark = pytest.mark.usefixtures("empty_mirror", "nvidia_smi")


def recorded(place):
    return {
        (entry["id"], trial["gpu"]): (trial["passed"], trial["gpu_tests"]["passed"])
        for entry in place.catalog["variants"]
        for trial in entry["trials"]
        if trial["by"] == "verify"
    }


@pytest.mark.parametrize(
    "place", ["bucket", pytest.param("in_folder", marks=pytest.mark.slow)], indirect=True
)
def test_a_release_is_verified_and_its_results_are_recorded_when_asked(
    place, minio, nvidia_smi, tmp_path
):
    env = s3_variables(minio)
    toy = Toy.create(tmp_path / "toy")
    toy.set_test(f'env\n{SUITE}\n[ -z "$BROKEN" ]')
    toy.run("build-all", "--to", place.target, **env)
    (tmp_path / "user").mkdir()
    user, verify = Toy(tmp_path / "user"), ["verify", "--channel", place.target]

    before = place.snapshot()
    out = user.run(*verify, **env)
    assert place.snapshot() == before
    written = [*user.output.glob("logs/*"), *user.output.glob("verify/*")]
    assert len(written) == 4
    assert SECRET not in out + "".join(file.read_text() for file in written)

    nvidia_smi.write_text("#!/bin/sh\necho 'Toy GPU, 570.1'")
    user.run(*verify, "--record", "--require-gpu", status=4, **env)
    assert recorded(place) == {(CPU, None): (True, 0)}
    user.run(*verify, "--record", "--only", GPU, HAS_GPU="1", BROKEN="1", status=4, **env)
    assert recorded(place)[GPU, "Toy GPU"] == (False, 1)
    assert b"Toy GPU" in place.get("index.html")

    user.run("yank", "--channel", place.target, "kernel-*", "--force", **env)
    user.run(*verify, **env)
    assert GPU not in (user.output / "verify/summary.md").read_text()


def test_a_refused_key_or_a_lost_object_is_named_without_a_secret(bucket, minio, upload, tmp_path):
    upload(bucket, built := Built(tmp_path / "built", CPU, GPU))
    toy = Toy(tmp_path)
    env, verify = s3_variables(minio), ["verify", "--channel", bucket.target]
    wrong = env | {"AWS_SECRET_ACCESS_KEY": f"{SECRET}-wrong"}
    refusal = toy.run(*verify, status=6, **wrong)
    assert "your credentials" in refusal
    bucket.delete(built.file("kernel"))
    out = toy.run(*verify, status=4, **env)
    assert "cannot fetch kernel-1.0" in out
    text = refusal + out + (toy.output / "verify/junit.xml").read_text()
    assert SECRET not in text and "X-Amz-Signature" not in text


@pytest.mark.slow
@pytest.mark.parametrize("kind", [hosts.Prefix, hosts.Artifactory])
def test_a_private_hosted_channel_is_read_with_its_token(
    kind, stranger, monkeypatch, upload, tmp_path
):
    with kind().running() as host:
        monkeypatch.setenv(host.variable, hosts.TOKEN)
        upload(host, Built(tmp_path / "built", CPU, GPU))
        host.reindex()
        out = Toy(tmp_path).run("verify", "--channel", host.target, **{host.variable: hosts.TOKEN})
    assert f"verify {GPU}: done" in out


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "path"), [("anaconda", "conda/team"), ("quetz", "get/team")])
def test_a_token_that_travels_in_the_url_is_not_written_down(kind, path, stranger, tmp_path):
    token, user = "planted-t0ken", Toy(tmp_path)
    ship(tmp_path / "served/t" / token / path, "cpu_pytorch210_0", "cat $PREFIX/conda-meta/*")
    with serve_folder(tmp_path / "served", token=token) as server:
        target = f"{kind}+http://{server.address}/team"
        out = user.run("verify", "--channel", target, **{f"{kind.upper()}_API_KEY": token})
    written = [*user.output.glob("logs/*"), *user.output.glob("verify/*")]
    text = out + "".join(file.read_text() for file in written)
    assert server.address in text and token not in text
