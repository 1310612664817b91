"""scripts/pixi, on machines that have one way each to get pixi."""

import shutil
from pathlib import Path

import pytest
import tomllib

from apex_channel.net.network import PUBLIC_URL
from loopback import serve_folder, write_channel
from toy import CHECKOUT, Toy

PIXI = CHECKOUT / "scripts" / "pixi"


@pytest.mark.parametrize("installer", ["mamba", "python3"])
def test_pixi_is_installed_once_under_the_users_folders(run, bare_machine, installer):
    env = bare_machine(installer)
    version = run(PIXI, "--version", env=env)
    assert version.startswith("pixi 0.")
    assert [path.name for path in Path(env["HOME"], ".local/share/apex-channel").iterdir()] == [
        "pixi"
    ]
    Path(env["PATH"], installer).unlink()
    assert run(PIXI, "--version", env=env) == version


def test_a_pixi_on_path_runs_in_the_checkout_with_the_arguments_intact(run, bare_machine, tmp_path):
    env = bare_machine()
    pixi = Path(env["PATH"], "pixi")
    pixi.write_text('#!/bin/sh\nprintf "%s\\n" "$PWD" "$@"\n')
    pixi.chmod(0o755)
    out = run(PIXI, "run", "a b", "*", env=env, cwd=tmp_path)
    assert out.splitlines() == [str(CHECKOUT), "run", "a b", "*"]


def test_on_arm_pixi_is_given_the_same_workspace_for_that_platform(run, bare_machine, tmp_path):
    env, checkout = bare_machine("ln", "sed"), tmp_path / "a checkout"
    (checkout / "scripts").mkdir(parents=True)
    for name in ("scripts/pixi", "pixi.toml"):
        shutil.copy(CHECKOUT / name, checkout / name)
    pixi = Path(env["HOME"], ".local/share/apex-channel-aarch64/pixi")
    pixi.parent.mkdir(parents=True)
    (uname := Path(env["PATH"], "uname")).unlink()
    for program, script in ((uname, "echo aarch64"), (pixi, 'printf "%s\\n" "$@"')):
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
    words = run(checkout / "scripts/pixi", "run", "plan", "a b", env=env).splitlines()
    assert words == ["run", "--manifest-path", ".pixi/linux-aarch64", "plan", "a b"]

    expected = tomllib.loads((CHECKOUT / "pixi.toml").read_text())
    expected["workspace"]["platforms"] = ["linux-aarch64"]
    expected["activation"]["env"]["PYTHONPATH"] = "$PIXI_PROJECT_ROOT/../../scripts"
    for table in (expected, *expected["feature"].values()):
        for task in table.get("tasks", {}).values():
            task["cwd"] = "../.."
    assert tomllib.loads((checkout / words[2] / "pixi.toml").read_text()) == expected


def test_pixi_is_given_a_certificate_that_is_named_for_requests(run, bare_machine, tmp_path):
    env = bare_machine()
    env.pop("SSL_CERT_FILE", None)
    pixi = Path(env["PATH"], "pixi")
    pixi.write_text('#!/bin/sh\nprintf %s "$SSL_CERT_FILE"\n')
    pixi.chmod(0o755)
    (bundle := tmp_path / "my ca.pem").touch()
    assert run(PIXI, env=env | {"REQUESTS_CA_BUNDLE": str(bundle)}) == str(bundle)


def test_python_fetches_pixi_from_the_mirror_in_pixis_configuration(run, bare_machine, tmp_path):
    env = bare_machine("python3")
    write_channel(tmp_path / "site", "pixi", "0.60", "bin/pixi", "#!/bin/sh\necho mirrored\n")
    with serve_folder(tmp_path / "site") as mirror:
        config = f'[mirrors]\n"{PUBLIC_URL}" = ["http://{mirror.address}"]\n'
        Toy(Path(env["HOME"])).write(".pixi/config.toml", config)
        assert run(PIXI, env=env) == "mirrored\n"


def test_with_no_installer_the_error_says_what_to_get(run, bare_machine):
    env = bare_machine()
    env["PATH"] += f":{PIXI.parent}"  # The script must not take itself for pixi.
    assert "mamba, micromamba, conda, or python3" in run(PIXI, "--version", env=env, status=1)
