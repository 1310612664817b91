import codecs
import io
import stat
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from apex_channel.net.condarc import channel_url, map_channel
from apex_channel.util.errors import InputError

URL = "file:///srv/apex-channel"
ENTRY = 'apex-channel: "file:///srv"'
BLOCK = f"custom_channels:\n  {ENTRY}\n"


@pytest.fixture
def condarc(tmp_path):
    return tmp_path / ".condarc"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", BLOCK),
        ("# mine", f"# mine\n{BLOCK}"),
        ("---\n", f"---\n{BLOCK}"),
        ("channels:\n- a   # first\n\n# end\n", f"channels:\n- a   # first\n\n# end\n{BLOCK}"),
        ("ssl_verify: yes", f"ssl_verify: yes\n{BLOCK}"),
        ("---\na: 1\n...\n", f"---\na: 1\n{BLOCK}...\n"),
        ("  a: 1\n", f"  a: 1\n  custom_channels:\n    {ENTRY}\n"),
        ("{}\n", f"{{custom_channels: {{{ENTRY}}}}}\n"),
        ("custom_channels:\n    b: c\nz: 1\n", f"custom_channels:\n    {ENTRY}\n    b: c\nz: 1\n"),
        ("custom_channels: {b: c}\n", f"custom_channels: {{{ENTRY}, b: c}}\n"),
        ("custom_channels:  # none\nz: 1\n", f"custom_channels: {{{ENTRY}}}  # none\nz: 1\n"),
        ("custom_channels: null\n", f"custom_channels: {{{ENTRY}}}\n"),
        ("custom_channels:\n  apex-channel: /old # why\n", f"{BLOCK.rstrip()} # why\n"),
        ("custom_channels:\n  apex-channel:\n", BLOCK),
    ],
)
@pytest.mark.parametrize(("mark", "newline"), [(b"", "\n"), (codecs.BOM_UTF8, "\r\n")])
def test_only_the_mapping_changes(condarc, before, after, mark, newline):
    newline = newline if "\n" in before else "\n"
    condarc.write_bytes(mark + before.replace("\n", newline).encode())
    assert map_channel(condarc, URL)
    assert not map_channel(condarc, URL)
    assert condarc.read_bytes() == mark + after.replace("\n", newline).encode()


WORDS = st.text("ab #{é'\"", max_size=6)


@given(
    settings=st.dictionaries(
        WORDS, WORDS | st.booleans() | st.lists(WORDS, max_size=3), max_size=4
    ),
    channels=st.none() | st.dictionaries(WORDS | st.just("apex-channel"), WORDS, max_size=3),
    flow=st.sampled_from([False, True, None]),
)
def test_every_other_setting_keeps_its_value(settings, channels, flow):
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = flow
    text = io.StringIO()
    yaml.dump(settings if channels is None else {**settings, "custom_channels": channels}, text)
    with tempfile.TemporaryDirectory() as folder:
        condarc = Path(folder, ".condarc")
        condarc.write_text(text.getvalue(), encoding="utf-8")
        map_channel(condarc, URL)
        mapped = {**(channels or {}), "apex-channel": "file:///srv"}
        assert yaml.load(condarc) == {**settings, "custom_channels": mapped}


def test_a_link_and_its_targets_mode_are_kept(condarc, tmp_path):
    target = tmp_path / "dotfiles" / "condarc"
    target.parent.mkdir()
    target.write_text("a: 1\n")
    target.chmod(0o600)
    condarc.symlink_to("dotfiles/condarc")
    map_channel(condarc, URL)
    assert condarc.is_symlink()
    assert target.read_text() == f"a: 1\n{BLOCK}"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("channels: [a\n", ":2: not valid YAML"),
        ("custom_channels: {}\ncustom_channels: {}\n", ":2: .* already set on line 1"),
        ("custom_channels: [a]\n", ":1: expected lines of the form"),
        ("other: &shared {b: c}\ncustom_channels: *shared\n", "without changing other settings"),
    ],
)
def test_a_file_that_cannot_be_edited_safely_is_left_alone(condarc, text, message):
    condarc.write_text(text)
    with pytest.raises(InputError, match=message):
        map_channel(condarc, URL)
    assert condarc.read_text() == text


@pytest.mark.parametrize(
    ("location", "url"),
    [
        ("/a b/é#/apex-channel/", "file:///a%20b/%C3%A9%23/apex-channel"),
        ("http://127.0.0.1:8000/apex-channel/", "http://127.0.0.1:8000/apex-channel"),
        (URL, URL),
    ],
)
def test_a_location_becomes_a_url(location, url):
    assert channel_url(location) == url


def test_a_folder_of_another_name_is_refused():
    with pytest.raises(InputError, match='must end in "/apex-channel"'):
        channel_url("/srv/nightly")


@pytest.mark.parametrize(
    "url",
    [
        "https://me:s3cret@127.0.0.1/apex-channel",
        "https://127.0.0.1/t/s3cret/apex-channel",
        "https://127.0.0.1/apex-channel?key=s3cret",
    ],
)
def test_a_credential_is_refused_and_not_repeated(url):
    with pytest.raises(InputError) as error:
        channel_url(url)
    assert "s3cret" not in str(error.value)


def test_use_edits_the_users_file_and_prints_the_line_for_pixi(toy, tmp_path):
    out = toy.run("use", HOME=str(tmp_path), CONDARC="")
    assert f"pixi workspace channel add {toy.output.as_uri()}/apex-channel" in out
    assert "Nothing is published there yet" in out
    assert f'apex-channel: "{toy.output.as_uri()}"' in (tmp_path / ".condarc").read_text()
    assert "already maps" in toy.run("use", CONDARC=str(tmp_path / ".condarc"))


def test_use_refuses_a_condarc_variable_that_clients_ignore(toy, tmp_path):
    error = toy.run("use", status=2, CONDARC=str(tmp_path / "config"))
    assert ".condarc, condarc, *.yml or *.yaml" in error
    assert not (tmp_path / "config").exists()
    assert "now maps" in toy.run("use", CONDARC=str(tmp_path / "config.yml"))
    assert "Mind the file's name" in toy.run("use", "--condarc", str(tmp_path / "config"))
