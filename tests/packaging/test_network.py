"""Mirrors, proxies and certificates, against servers on loopback."""

import os
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apex_channel.net.mirror import Mirror, redact
from apex_channel.net.network import PUBLIC_URL, VARIABLES, Network
from apex_channel.net.solver import Solver
from apex_channel.net.tools import BUILDERS
from apex_channel.util.errors import InputError
from apex_channel.util.layout import tools_folder
from building import installed, published
from loopback import PACKAGE, serve_folder, serve_proxy, write_certificates, write_channel
from toy import CPU, DRIVER_ENVIRONMENT, Toy

SECRET = "s3cr3t"
LOGIN = f"me:p@{SECRET}"
LOGIN_IN_A_URL = f"me:p%40{SECRET}"
CONDARC, PIXI = ".condarc", ".pixi/config.toml"
RECIPE = f"""\
package:
  name: probe
  version: "1.0"
build:
  string: cpu_h00000000
  script: cp $PREFIX/share/{PACKAGE}.txt $PREFIX/share/seen.txt
requirements:
  host:
    - {PACKAGE}
  run:
    - {PACKAGE}
"""
TESTS = "tests:\n  - script:\n      - test -s $PREFIX/share/seen.txt\n"


class User:
    """Someone with no settings but those that a test writes, and a project that needs PACKAGE."""

    def __init__(self, home):
        self.home = home
        self.project = Toy(home / "project")
        self.project.write("variants/cpu.yaml", "toolkit: cpu\npytorch: 2.10\n")
        self.project.write("recipes/probe/recipe.yaml", RECIPE + TESTS)
        self.project.write("recipes/probe/meta.yaml", RECIPE)

    def write(self, name, text):
        Toy(self.home).write(name, text)

    def is_served(self, **variables):
        """Whether a new process solves PACKAGE."""
        return self.project.plan(**variables)[CPU]["available"]


@pytest.fixture
def user(tmp_path, monkeypatch):
    (tools := tmp_path / "home/.local/share" / tools_folder().name).mkdir(parents=True)
    for prefix in map(installed, BUILDERS[1:]):  # The mirrors here could not provide them.
        (tools / prefix.name).symlink_to(prefix)
    own = {"HOME": str(tmp_path / "home"), "RATTLER_CACHE_DIR": str(tmp_path / "cache")}
    foreign = ("CONDA", "MAMBA", "PIXI_HOME", "PIXI_PROJECT", "RATTLER", "XDG", *VARIABLES)
    monkeypatch.setenv("SSL_CERT_FILE", "")  # So that it is put back, should a Solver set it.
    for variables in (os.environ, DRIVER_ENVIRONMENT):
        for name in list(variables):
            if name.startswith(foreign) or name.lower().endswith("_proxy"):
                monkeypatch.delitem(variables, name)
        for name, value in own.items():
            monkeypatch.setitem(variables, name, value)
    return User(tmp_path / "home")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder to serve, with the channel under three names."""
    folder = tmp_path_factory.mktemp("site")
    for path in ("conda-forge", "repository/cf", f"t/{SECRET}/conda-forge"):
        write_channel(folder / path)
    return folder


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("certificates"))


def assert_builds_and_keeps_secrets(user, builder, **variables):
    out = user.project.run("build-all", "--builder", builder, **variables)
    assert user.project.results() == {CPU: "published"}
    files = published(user.project)["probe", "cpu"]
    assert files["share/seen.txt"] == b"mirrored\n"
    written = {p: p.read_bytes() for p in user.project.output.rglob("*") if p.is_file()}
    texts = {"output": out.encode(), **files, **written}
    assert [name for name, text in texts.items() if SECRET.encode() in text] == []


@pytest.mark.parametrize("builder", BUILDERS)
def test_condas_mirror_proxy_and_certificate_serve_every_builder(user, site, authority, builder):
    with (
        serve_folder(site, authority.parent, LOGIN) as mirror,
        serve_proxy(mirror, LOGIN) as proxy,
    ):
        base = f"https://{LOGIN_IN_A_URL}@{proxy.hidden}"
        user.write(
            CONDARC,
            f"channel_alias: {base}\nssl_verify: {authority}\n"
            f"proxy_servers:\n  https: http://{LOGIN_IN_A_URL}@{proxy.address}\n"
            f"channels: [{base}/own, defaults]\ndefault_channels: [{base}/main]\n",
        )
        assert_builds_and_keeps_secrets(user, builder)
    assert {path.split("/")[1] for path in mirror.requests} == {"conda-forge"}
    assert set(proxy.requests) == {proxy.hidden}


@pytest.mark.parametrize(
    "builder", [BUILDERS[0], *(pytest.param(b, marks=pytest.mark.slow) for b in BUILDERS[1:])]
)
def test_pixis_mirror_and_proxy_serve_every_builder(user, site, authority, builder):
    with serve_folder(site, authority.parent) as mirror, serve_proxy(mirror) as proxy:
        user.write(
            PIXI,
            f'[mirrors]\n"{PUBLIC_URL}" = ["https://{proxy.hidden}/repository/cf"]\n'
            f'[proxy-config]\nhttps = "http://{proxy.address}"\n',
        )
        assert_builds_and_keeps_secrets(user, builder, REQUESTS_CA_BUNDLE=str(authority))


@pytest.mark.slow
@pytest.mark.parametrize("builder", BUILDERS)
def test_checking_can_be_turned_off_except_in_rattler_build(user, site, authority, builder):
    with serve_folder(site, authority.parent) as mirror:
        user.write(CONDARC, f"channel_alias: https://{mirror.address}\nssl_verify: false\n")
        if builder == "rattler-build":
            assert "authority in SSL_CERT_FILE" in user.project.run("build-all", status=3)
        else:
            assert_builds_and_keeps_secrets(user, builder)


@pytest.mark.slow
@pytest.mark.parametrize("builder", BUILDERS)
@pytest.mark.parametrize("bundle", VARIABLES)
def test_variables_and_a_token_serve_every_builder(user, site, authority, builder, bundle):
    with (
        serve_folder(site, authority.parent, token=SECRET) as mirror,
        serve_proxy(mirror, LOGIN) as proxy,
    ):
        variables = {
            "CONDA_CHANNEL_ALIAS": f"https://{proxy.hidden}/t/{SECRET}",
            "HTTPS_PROXY": f"http://{LOGIN_IN_A_URL}@{proxy.address}",
            bundle: str(authority),
        }
        assert_builds_and_keeps_secrets(user, builder, **variables)


@pytest.mark.slow
@pytest.mark.parametrize("builder", BUILDERS)
def test_a_refused_download_shows_no_password(user, site, tmp_path, builder):
    write_channel(tmp_path / "site/conda-forge")
    next((tmp_path / "site").rglob("*.tar.bz2")).unlink()
    with serve_folder(tmp_path / "site", login=LOGIN) as mirror:
        user.write(CONDARC, f"channel_alias: http://{LOGIN_IN_A_URL}@{mirror.address}\n")
        out = user.project.run("build-all", "--builder", builder, status=3)
    logs = "".join(path.read_text() for path in (user.project.output / "logs").iterdir())
    assert "404" in logs
    assert SECRET not in out + logs


def test_a_certificate_is_refused_until_some_place_names_its_authority(user, site, authority):
    with serve_folder(site, authority.parent, LOGIN) as mirror:
        user.write(CONDARC, f"channel_alias: https://{LOGIN_IN_A_URL}@{mirror.address}\n")
        error = user.project.run("plan", status=6)
        assert mirror.address in error and "certificates" in error and SECRET not in error
        assert not mirror.requests
        for variable in (*VARIABLES, "CONDA_SSL_VERIFY"):
            assert user.is_served(**{variable: str(authority)})
        user.write(PIXI, "tls-no-verify = true")
        assert user.is_served()


def test_certificates_named_in_two_places_are_both_trusted(user, authority, tmp_path, monkeypatch):
    other = write_certificates(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(other))
    user.write(CONDARC, f"ssl_verify: {authority.parent}\n")  # A folder, which also holds keys.
    bundle = Network().certificates.read_text()
    assert other.read_text() in bundle and authority.read_text() in bundle
    assert "PRIVATE KEY" not in bundle


def test_proxy_variables_come_first_and_no_proxy_is_obeyed(user, site):
    with serve_folder(site) as mirror, serve_proxy(mirror) as proxy:
        user.write(CONDARC, f"proxy_servers: {{http: {proxy.hidden}}}\n")  # It refuses.
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            hidden = f"http://{proxy.hidden}"
            assert user.is_served(CONDA_CHANNEL_ALIAS=hidden, **{name: proxy.address})
        assert user.is_served(CONDA_CHANNEL_ALIAS=f"http://{mirror.address}", NO_PROXY="127.0.0.1")


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (CONDARC, "\ufeffchannel_alias: {url}/\r\n"),
        (CONDARC, "channel_alias: {url}/t/" + SECRET),
        (CONDARC, "channel_alias: file://{site}"),
        (".conda/condarc.d/site.yml", "custom_channels:\n  conda-forge: {url}"),
        (".mambarc", "mirrored_channels:\n  conda-forge:\n    - {url}/repository/cf"),
        (CONDARC, "channel_alias: {url}\nmirrored_channels:\n  conda-forge:\n    - {public}"),
        (PIXI, '[mirrors]\n"{public}/" = ["{url}/repository/cf/"]'),
        (".config/rattler/config.toml", '[mirrors]\n"{host}" = ["{url}"]'),
    ],
)
def test_a_mirror_is_found_in_each_usual_place(user, site, tmp_path, file, text):
    before = Solver().network.channel
    with serve_folder(site) as mirror:
        host = PUBLIC_URL.rpartition("/")[0]
        url = f"http://{mirror.address}"
        user.write(file, text.format(url=url, site=site, public=PUBLIC_URL, host=host))
        solver = Solver()
        solver.install(solver.solve([PACKAGE], solver.machine), tmp_path / "env")
    assert (tmp_path / f"env/share/{PACKAGE}.txt").read_text() == "mirrored\n"
    assert solver.network.channel != before


def test_the_next_mirror_serves_when_the_first_is_down(user, site):
    with serve_folder(site) as mirror, serve_proxy(mirror) as proxy:
        urls = [f"http://{address}/conda-forge" for address in (proxy.hidden, mirror.address)]
        user.write(CONDARC, f"mirrored_channels: {{conda-forge: {urls}}}\n")
        assert user.is_served()


def test_threads_share_a_solver_whose_cache_follows_the_variable(user, site, tmp_path, monkeypatch):
    with serve_folder(site) as mirror, ThreadPoolExecutor(4) as pool:
        user.write(CONDARC, f"channel_alias: http://{mirror.address}\n")
        solver = Solver()

        def install(prefix):
            solver.install(solver.solve([PACKAGE], solver.machine), prefix)
            return (prefix / f"share/{PACKAGE}.txt").read_text()

        for cache in (tmp_path / "first", tmp_path / "second"):
            monkeypatch.setenv("RATTLER_CACHE_DIR", str(cache))
            assert set(pool.map(install, [cache / str(n) for n in range(4)])) == {"mirrored\n"}
            assert (cache / f"pkgs/{PACKAGE}-1.0-0").is_dir()


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        (CONDARC, f"\nchannel_alias: me:{SECRET}@host", r"\.condarc:2: channel_alias: not the URL"),
        (CONDARC, f"channel_alias: http://me:{SECRET}/x@host", "percent-encode"),
        (CONDARC, "ssl_verify: ~/gone.pem", r"\.condarc:1: ssl_verify: .*gone.pem cannot be read"),
        (CONDARC, "ssl_verify: ~/.condarc", "holds no certificate"),
        (CONDARC, "proxy_servers:\n  http: {a: b}", r":2: \"proxy_servers\" takes plain text"),
        (PIXI, f"[proxy-config]\nhttp = http://me:{SECRET}@host", r"config.toml: .*line 2"),
    ],
)
def test_a_wrong_setting_is_named_without_its_password(user, file, text, message):
    user.write(file, text)
    with pytest.raises(InputError, match=message) as raised:
        Solver()
    assert SECRET not in str(raised.value)


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(st.characters(codec="utf-8"), min_size=1), st.text(st.characters(codec="utf-8")))
def test_any_login_is_taken_out_of_a_url_whole(name, password):
    url = f"https://{quote(name, safe='')}:{quote(password, safe='')}@127.0.0.1:1/cf"
    mirror = Mirror.parse(url, "test")
    assert mirror.url == "https://127.0.0.1:1/cf"
    assert mirror.authentication == {"BasicHTTP": {"username": name, "password": password}}
    assert redact(f"cannot get {url} now") == "cannot get https://***@127.0.0.1:1/cf now"
