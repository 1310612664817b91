"""The hosted kinds, and what every kind of server may do wrong."""

import base64
import json
import subprocess
from urllib.parse import quote, quote_plus

import pytest

import hosts
from apex_channel.channel.backends import retries
from apex_channel.net.s3_settings import Settings
from hosts import CHANNEL, LOSE_REPLY, RESET, TOKEN
from loopback import HOST, serve_folder, write_certificates
from publishing import KEY, SECRET, Built, s3_variables
from toy import CPU, GPU, Toy


@pytest.fixture(params=hosts.KINDS, ids=lambda kind: kind.kind)
def host(request, stranger, monkeypatch):
    with request.param().running() as host:
        monkeypatch.setenv(host.variable, TOKEN)
        yield host


def only(*kinds):
    return pytest.mark.parametrize("host", kinds, indirect=True, ids=lambda kind: kind.kind)


@pytest.fixture
def relay(bucket, monkeypatch):
    with hosts.Relay(bucket.client.meta.endpoint_url).running() as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{relay.address}")
        yield relay


def is_write(request):
    return request.method not in ("GET", "HEAD")


def carries_a_package(request):
    return b"conda_pkg_format_version" in request.body


def test_packages_go_up_in_order_and_only_once(host, built, upload):
    assert upload(host, built, "--dry-run").count("would send") == 4 and not host.writes()
    upload(host, built)
    assert host.hashes == built.hashes
    assert [file.partition("/")[0] for file in host.files] == ["linux-64"] * 2 + ["noarch"] * 2
    for _ in ("before the server has indexed them", "and after"):
        host.requests.clear()
        assert upload(host, built).count("is there already") == 4 and not host.writes()
        host.reindex()


def test_rattler_builds_own_client_takes_the_server_for_real(host, built):
    url = f"http://{host.address}{'/api' if host.kind == 'anaconda' else host.base}"
    name = "--owner" if host.kind == "anaconda" else "--channel"
    command = ["rattler-build", "upload", host.kind, "--url", url, name, CHANNEL]
    subprocess.run([*command, *built.files.values()], check=True, capture_output=True)
    assert host.hashes == built.hashes


def test_other_bytes_are_refused_before_any_write(host, upload, tmp_path):
    upload(host, Built(tmp_path / "first", CPU))
    host.requests.clear()
    assert "never overwritten" in upload(host, Built(tmp_path / "again", GPU, seed=1), status=5)
    assert not host.writes()


@only(hosts.Anaconda, hosts.Prefix, hosts.Quetz)
@pytest.mark.parametrize(("seed", "status"), [(0, 0), (1, 5)])
def test_a_publisher_that_gets_in_between_is_noticed(host, upload, tmp_path, seed, status):
    rival = Built(tmp_path / "rival", CPU, seed=seed)
    glue = rival.file("glue")

    def get_in_first(request):
        if carries_a_package(request):
            host.store(rival.files[glue].name, rival.files[glue].read_bytes(), None)

    host.fault = get_in_first
    upload(host, Built(tmp_path / "own", CPU), status=status)
    assert host.hashes[glue] == rival.hashes[glue] and len(host.files) == (1 if status else 2)


def test_promote_copies_to_and_from_a_hosted_channel(host, in_folder, built, upload, driver):
    upload(in_folder, built)
    driver("promote", "--from", in_folder, "--to", host)
    host.reindex()
    driver("promote", "--from", host, "--to", copy := in_folder.sibling("copy"), "--only", GPU)
    assert copy.hashes.items() < host.hashes.items() == built.hashes.items()
    assert len(copy.hashes) == 3


@only(hosts.Anaconda)
def test_anaconda_promotes_and_yanks_by_label(host, built, upload, driver):
    nightly = f"{host.target}/nightly"
    upload(nightly, built)
    host.requests.clear()
    driver("promote", "--from", nightly, "--to", host)
    assert host.under("main") == host.under("nightly") == built.files.keys()
    assert not any(map(carries_a_package, host.requests))

    driver("yank", "--channel", host, "kernel-*", "--force")
    assert f"leave out {GPU}" in upload(host, built)
    assert host.under("main") == {built.file("glue"), built.file("app-1.0-cpu")}
    assert host.under("main-yanked") == {built.file("kernel")}
    driver("yank", "--channel", host, "kernel-*", "--undo")
    assert all(labels == {"main", "nightly"} for labels in host.labels.values())


@only(hosts.Quetz)
def test_what_a_kind_cannot_do_is_said(host, built, upload, driver):
    assert "server's own interface" in driver("yank", "--channel", host, "app-*", status=2)
    assert "can only be read" in upload(f"http://{host.address}/{CHANNEL}", built, status=2)
    assert not host.requests


FAULTS = RESET, (429, b"", {"Retry-After": "30"}), (500, b""), (503, b""), LOSE_REPLY


def test_transient_errors_are_retried_with_growing_waits(host, built, upload, waits):
    host.fail(carries_a_package, *FAULTS)
    assert upload(host, built).count("Trying again") == len(FAULTS)
    assert host.hashes == built.hashes
    assert waits.pop(1) == 30 and waits == sorted(waits)


@only(hosts.Anaconda)
def test_a_commit_whose_reply_is_lost_counts(host, built, upload, waits):
    host.fail(lambda request: "/commit/" in request.path, LOSE_REPLY)
    upload(host, built)
    assert host.under("main") == built.files.keys() and len(waits) == 1


@pytest.mark.parametrize("name", [".conda", "apex-channel.json", "repodata.json"])
def test_s3_retries_transient_errors(relay, bucket, built, upload, waits, name):
    relay.fail(lambda request: is_write(request) and request.path.endswith(name), *FAULTS)
    upload(bucket, built)
    assert bucket.hashes == built.hashes and len(waits) == len(FAULTS)
    assert len(bucket.catalog["variants"]) == 2
    bucket.assert_sound()


def test_s3_retries_a_download_that_breaks_off(
    relay, bucket, in_folder, built, upload, driver, waits
):
    upload(bucket, built)
    relay.fail(
        lambda request: request.path.endswith(".conda"), (200, b"PK", {"Content-Length": "99"})
    )
    driver("promote", "--from", bucket, "--to", in_folder)
    assert in_folder.hashes == built.hashes and len(waits) == 1


def test_s3_writes_conditionally_and_the_indexes_last(relay, bucket, built, upload):
    upload(bucket, built, "--only", CPU)
    relay.requests.clear()
    upload(bucket, built)
    assert all(
        "If-Match" in one.headers or "If-None-Match" in one.headers for one in relay.writes()
    )
    assert [one.path.partition("/apex-channel/")[2] for one in relay.writes()][1:] == [
        built.file("kernel"),
        built.file("app-1.0-cuda"),
        "apex-channel.json",
        *(f"{s}/repodata.json{form}" for s in ("linux-64", "noarch") for form in ("", ".zst")),
        "index.html",
    ]


@pytest.mark.parametrize("name", ["apex-channel.json", "noarch/repodata.json", "index.html"])
def test_s3_keeps_what_a_rival_wrote_meanwhile(relay, bucket, built, upload, tmp_path, name):
    rival = Built(tmp_path / "rival", "cpu-pytorch2.9")
    upload(bucket, built, "--only", CPU)

    def get_in_first(request):
        if is_write(request) and request.path.endswith(name):
            relay.fault = lambda _: None
            arguments = "upload", "--output", str(rival.root), "--to", bucket.target
            Toy(tmp_path).run(*arguments, **s3_variables(bucket.client))

    relay.fault = get_in_first
    upload(bucket, built)
    assert bucket.hashes == built.hashes | rival.hashes
    assert bucket.indexed(".zst") == bucket.indexed()
    assert bucket.get("index.html").count(b"<h3>") == len(bucket.catalog["variants"]) == 3


def test_an_s3_server_that_ignores_conditions_is_refused(relay, bucket, built, upload):
    relay.fault = lambda request: (200, b"", {"ETag": '"0"'}) if is_write(request) else None
    assert "ignores conditional writes" in upload(bucket, built, status=5)
    assert not any(map(carries_a_package, relay.requests))


def test_a_full_bucket_is_not_retried_and_a_second_run_completes(
    relay, bucket, built, upload, waits
):
    relay.fail(lambda request: is_write(request) and "noarch/repodata" in request.path, (507, b""))
    assert "free space" in upload(bucket, built, status=5) and not waits
    bucket.assert_sound()
    upload(bucket, built)
    assert bucket.hashes == built.hashes


@only(hosts.Prefix)
def test_a_lasting_fault_ends_the_run_before_what_depends_on_it(host, built, upload, waits):
    host.fault = lambda request: (502, b"") if is_write(request) else None
    assert f"failed {retries.ATTEMPTS} times, last with: 502" in upload(host, built, status=5)
    assert len(host.writes()) == retries.ATTEMPTS == len(waits) + 1


def test_a_refused_credential_is_named_and_not_retried(host, built, upload, waits, monkeypatch):
    host.fail(is_write, (403, b""))
    assert f"refused the credential from {host.variable}" in upload(host, built, status=5)
    assert len(host.writes()) == 1
    host.requests.clear()
    monkeypatch.setenv(host.variable, "expired")
    assert f"refused the credential from {host.variable}" in upload(host, built, status=5)
    assert len(host.requests) == 1 and not waits
    monkeypatch.delenv(host.variable)
    assert f"Set {host.variable}" in upload(host, built, status=5)


def test_s3_names_what_is_wrong_with_its_settings(relay, bucket, built, upload, monkeypatch):
    assert "has no bucket absent" in upload("s3://absent/channel", built, status=5)
    relay.requests.clear()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "expired")
    assert "refused the credential from AWS_ACCESS_KEY_ID" in upload(bucket, built, status=5)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "Set both" in upload(bucket, built, status=2)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "needs credentials" in upload(bucket, built, status=5)
    assert len(relay.requests) == 1


@pytest.mark.parametrize("scheme", ["s3", "anaconda+http", "prefix+http"])
@pytest.mark.parametrize("answer", [(404, b"<html>"), (200, b"<html>"), (200, {"packages": 1})])
def test_a_server_of_another_kind_gives_an_error(
    built, upload, stranger, monkeypatch, scheme, answer
):
    for name in ("ANACONDA_API_KEY", "PREFIX_API_KEY", "S3_ACCESS_KEY_ID", "S3_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, TOKEN)
    with hosts.Host().running() as other:
        other.fault = lambda _: answer
        monkeypatch.setenv("S3_ENDPOINT_URL", f"http://{other.address}")
        place = "bucket" if scheme == "s3" else other.address
        assert "Check" in upload(f"{scheme}://{place}/{CHANNEL}", built, status=5)


def save(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def test_the_credential_may_come_from_rattlers_store(host, built, upload, stranger, monkeypatch):
    monkeypatch.delenv(host.variable)
    form = "BearerToken" if host.scheme == "Bearer " else "CondaToken"
    save(stranger / ".rattler/credentials.json", "\ufeff" + json.dumps({HOST: {form: TOKEN}}))
    upload(host, built)
    assert host.hashes == built.hashes


@only(hosts.Anaconda)
def test_the_credential_may_come_from_anaconda_client(host, built, upload, stranger, monkeypatch):
    monkeypatch.delenv(host.variable)
    name = quote_plus(f"http://{host.address}/api")
    save(stranger / f".continuum/anaconda-client/tokens/{name}.token", f"{TOKEN}\r\n")
    upload(host, built)
    assert host.hashes == built.hashes


@pytest.mark.parametrize("tool", ["pixi", "aws"])
def test_s3_settings_may_come_from_files(bucket, built, upload, stranger, monkeypatch, tool):
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "ENDPOINT_URL"):
        monkeypatch.delenv(f"AWS_{name}")
    url = bucket.client.meta.endpoint_url
    if tool == "pixi":
        keys = {"S3Credentials": {"access_key_id": KEY, "secret_access_key": SECRET}}
        save(stranger / ".rattler/credentials.json", json.dumps({f"s3://{bucket.bucket}": keys}))
        options = f'endpoint-url = "{url}"\nregion = "us-east-1"\nforce-path-style = true\n'
        save(stranger / ".pixi/config.toml", f"[s3-options.{bucket.bucket}]\n{options}")
    else:
        keys = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
        save(stranger / ".aws/config", f"[default]\nendpoint_url = {url}\n{keys}")
    assert Settings.find(bucket.bucket).endpoint == url  # Before anything is sent.
    upload(bucket, built)
    assert bucket.hashes == built.hashes


@pytest.mark.parametrize("status", [400, 401, 503])
def test_a_token_that_the_server_echoes_is_hidden(host, built, upload, waits, status):
    spellings = [TOKEN, quote(TOKEN, safe=""), TOKEN.replace("/", "\\/"), "\x1b[2J"]
    echo = " ".join([*spellings, "x" * 250, *[TOKEN] * 9]).encode()
    host.fault = lambda request: (status, echo) if is_write(request) else None
    printed = upload(host, built, status=5)
    assert "*** *** ***" in printed and "plant" not in printed and "\x1b" not in printed


@only(hosts.Artifactory)
def test_a_password_is_hidden_in_its_encoded_form(host, built, upload, stranger, monkeypatch):
    monkeypatch.delenv(host.variable)
    login = {"BasicHTTP": {"username": "me", "password": TOKEN}}
    save(stranger / ".rattler/credentials.json", json.dumps({HOST: login}))
    host.fault = lambda request: (401, request.headers["Authorization"].encode())
    assert "Basic ***\n" in upload(host, built, status=5)
    assert base64.b64decode(host.requests[0].headers["Authorization"][6:]) == f"me:{TOKEN}".encode()


@only(hosts.Quetz)
def test_a_token_may_end_in_a_line_break_but_not_hold_one(host, built, upload, monkeypatch):
    monkeypatch.setenv(host.variable, f"{TOKEN}\n{TOKEN}")
    assert "plant" not in upload(host, built, status=2)
    monkeypatch.setenv(host.variable, f"{TOKEN}\r\n")
    upload(host, built)


@only(hosts.Quetz)
def test_a_redirect_takes_no_credential_or_package_elsewhere(host, built, upload):
    with hosts.Host().running() as other:
        moved = 307, b"", {"Location": f"http://{other.address}/x?signature=planted"}
        host.fault = lambda _: moved
        printed = upload(host, built, status=5)
    assert "redirects to" in printed and "planted" not in printed
    assert other.requests and not other.writes()
    assert not any(TOKEN in str(request.headers) for request in other.requests)


@only(hosts.Quetz)
def test_a_redirect_within_the_server_is_followed(host, built, upload):
    def to_itself(request):
        return None if "moved" in request.url or not is_write(request) else moved(request)

    def moved(request):
        return 308, b"", {"Location": f"{request.url}&moved"}

    host.fault = to_itself
    upload(host, built)
    assert host.hashes == built.hashes


def test_a_private_web_channel_is_read_with_its_token_and_certificate(
    in_folder, built, upload, driver, stranger, monkeypatch, tmp_path, waits
):
    upload(tmp_path / "site/t/planted/channel", built)
    authority = write_certificates(tmp_path)
    save(stranger / ".rattler/credentials.json", json.dumps({HOST: {"CondaToken": "planted"}}))
    with serve_folder(tmp_path / "site", tmp_path, token="planted") as server:
        arguments = "promote", "--from", f"https://{server.address}/channel", "--to", in_folder
        printed = driver(*arguments, status=5)
        assert "certificates" in printed and not waits
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
        assert "planted" not in printed + driver(*arguments)
    assert in_folder.hashes == built.hashes
