"""Publishes what a builder has really built, and installs with the real clients."""

import json
import os
import re
import shlex
import shutil
import time
from contextlib import suppress
from html import unescape
from pathlib import Path

import pytest

import hosts
from publishing import KEY, SECRET, Built, InFolder, s3_variables, stem
from toy import CPU, GPU, PASSING_TEST, Toy

ON_A_GPU = """
echo '<testsuite><testcase><properties><property name="gpu" value="true"/></properties>
</testcase></testsuite>' > junit.xml
"""


@pytest.fixture
def toy(tmp_path):
    return Toy.create(tmp_path / "toy")


@pytest.mark.parametrize("client", ["conda", "mamba", "pixi"])
def test_clients_install_what_is_not_yanked(run, new_user, place, upload, driver, client, tmp_path):
    good = Built(tmp_path / "good", CPU, extension=".tar.bz2")
    good.add(GPU, version="0.9")
    upload(place, good, Built(tmp_path / "bad", CPU, version="2.0"))
    driver("yank", "--channel", place, "glue-2.0-*")
    url, env = place.target, new_user | {"CONDA_PKGS_DIRS": str(tmp_path / "pkgs")}
    prefix, tables = tmp_path / ".pixi/envs/default", ""
    if isinstance(place, InFolder):
        url = place.root.as_uri()
    elif client == "mamba":  # It has no S3 client.
        url = place.make_public()
    else:
        env |= s3_variables(place.client)
        tables = (
            f'[workspace.s3-options.{place.bucket}]\nendpoint-url = "{env["AWS_ENDPOINT_URL"]}"'
        )
        tables += '\nregion = "us-east-1"\nforce-path-style = true\n'
        keys = {"S3Credentials": {"access_key_id": KEY, "secret_access_key": SECRET}}
        (tmp_path / "logins").write_text(json.dumps({f"s3://{place.bucket}": keys}))
        env["RATTLER_AUTH_FILE"] = str(tmp_path / "logins")
    if client == "pixi":
        workspace = f'[workspace]\nchannels = ["{url}"]\nplatforms = ["linux-64"]\n'
        (tmp_path / "pixi.toml").write_text(workspace + tables)
        run(os.environ.get("PIXI_EXE") or "pixi", "add", "app", env=env, cwd=tmp_path)
    else:
        # The last of the page's lines pins the CUDA variant, which is older than the CPU one.
        line = re.findall(r"-c conda-forge ([^<]+)</code>", place.get("index.html").decode())[-1]
        options = ["--yes", "--override-channels", "--channel", url, "--prefix"]
        run(client, "create", *options, prefix, "app", env=env)
        run(client, "create", *options, tmp_path / "pinned", *shlex.split(unescape(line)), env=env)
        assert (tmp_path / "pinned/share/kernel.txt").exists()
    installed = {path.stem for path in prefix.glob("conda-meta/*.json")}
    assert installed == {stem(file) for file in good.files if "-1.0-" in file}


def test_build_all_publishes_to_a_bucket_and_respects_a_yank(toy, bucket, driver, tmp_path):
    smi = tmp_path / "bin" / "nvidia-smi"
    toy.write(smi, '#!/bin/sh\necho "Toy GPU, 580.0"\n')
    smi.chmod(0o755)
    toy.set_test(f"{PASSING_TEST}\nenv\n{ON_A_GPU}")
    env = s3_variables(bucket.client) | {"PATH": f"{smi.parent}:{os.environ['PATH']}"}
    printed = toy.run("build-all", "--to", bucket.target, **env)
    assert len(bucket.hashes) == 4 and b"tested on Toy GPU" in bucket.get("index.html")
    assert "PREFIX=" in (toy.output / "logs" / f"{CPU}.log").read_text()
    assert SECRET not in printed and not holders(toy.output, SECRET)

    driver("yank", "--channel", bucket, "app-*cuda*", "--force")
    before = bucket.hashes
    printed = toy.run("build-all", "--to", bucket.target, "--output", "elsewhere", **env)
    assert not re.search("^build ", printed, re.MULTILINE)
    assert re.search(f"{GPU} .* passed, but yanked", printed)
    assert bucket.hashes == before and len(before) == 3


def test_upload_takes_what_passed_last_and_needs_two_folders(toy, in_folder, upload, tmp_path):
    toy.run("build-all", "--only", CPU)
    toy.run("build-all", "--only", GPU)
    for name in ("passed", "packages"):
        shutil.copytree(toy.output / name, tmp_path / "artifact" / name)
    upload(in_folder, Built(tmp_path / "artifact"))
    assert in_folder.hashes == InFolder(toy.output / "apex-channel").hashes
    assert len(in_folder.hashes) == 4

    toy.set_test("false")
    toy.run("build-all", "--only", GPU, status=4)
    toy.run("clean", XDG_CACHE_HOME=str(tmp_path / "cache"))
    upload(later := in_folder.sibling("later"), Built(toy.output))
    assert [one["id"] for one in later.catalog["variants"]] == [CPU] and len(later.hashes) == 2


def test_a_token_reaches_no_log_report_or_process_list(toy, stranger):
    toy.set_build("glue", 'env >&2; echo "glue for $1"')
    toy.set_test("env")
    commands = set()
    with hosts.Quetz().running() as host:
        arguments = "build-all", "--only", CPU, "--to", host.target
        assert "refused" in toy.run(*arguments, status=5, QUETZ_API_KEY="expired")
        assert not toy.output.exists()
        host.fail(lambda request: request.method == "POST", (500, hosts.TOKEN.encode()))
        process = toy.start(*arguments, QUETZ_API_KEY=hosts.TOKEN)
        while process.poll() is None:
            for path in Path("/proc").glob("[0-9]*/cmdline"):
                with suppress(OSError):
                    commands.add(path.read_text(errors="replace"))
            time.sleep(0.02)
    printed = "".join(process.communicate())
    assert process.returncode == 0 and len(host.files) == 2 and "Error ***" in printed
    assert any(host.target in command for command in commands)
    assert hosts.TOKEN not in printed + "".join(commands)
    assert not holders(toy.output, hosts.TOKEN)


def holders(folder, secret):
    files = filter(Path.is_file, folder.rglob("*"))
    return [path for path in files if secret.encode() in path.read_bytes()]
