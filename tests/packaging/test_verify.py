"""verify from end to end, run in a folder that holds nothing but its output."""

import json
import os
import re
import shutil
import signal
import zipfile
from xml.etree import ElementTree

import pytest

from loopback import serve_folder
from shipping import SUITE, ship
from toy import CPU, GPU, Toy, is_running, wait_until

ROCM = "rocm63-pytorch2.8"
FAKE_TORCH = {
    "torch/__init__.py": "class cuda:\n"
    "    is_available = lambda: True\n"
    "    get_device_name = lambda: 'Radeon <b>'\n",
    "torch/utils/__init__.py": "",
    "torch/utils/collect_env.py": "if __name__ == '__main__': print('Toy version: ``` 2.8')",
}


class User(Toy):
    @property
    def channel(self):
        return self.root.parent / "a channel é"

    def start_verify(self, *arguments, **env):
        return self.start("verify", f"--channel={self.channel}", *arguments, **env)

    def verify(self, *arguments, **options):
        return self.run("verify", f"--channel={self.channel}", *arguments, **options)

    def summary(self):
        return (self.output / "verify/summary.md").read_text()

    def rows(self):
        """The summary's table: the result, modules, tests and GPU tests of each environment."""
        rows = [line.strip("| ").split(" | ") for line in re.findall(r"(?m)^\|.*", self.summary())]
        return {(row[0], row[1]): [row[2], *row[4:]] for row in rows[2:]}

    def suites(self):
        return {
            one.get("name"): one
            for one in ElementTree.parse(self.output / "verify/junit.xml").getroot()
        }

    def outcomes(self, suite):
        return {
            case.get("name"): "".join(part.tag for part in case if part.tag != "properties")
            for case in self.suites()[suite].iter("testcase")
        }


@pytest.fixture
def user(tmp_path, nvidia_smi):
    (tmp_path / "user").mkdir()
    return User(tmp_path / "user")


@pytest.fixture
def quick(user, empty_mirror):
    return user


def test_an_add_on_is_tested_with_the_variants_that_it_fits(quick):
    ship(quick.channel, "cpu_pytorch210_0")
    ship(quick.channel, "cuda129_pytorch210_0", version="2.0")
    ship(quick.channel, "old", "exit 1", name="extra", constrains=["app ==1.0"])
    ship(
        quick.channel,
        "new",
        "echo $((6 * 7)) extras",
        name="extra",
        build_number=1,
        constrains=["app ==1.0"],
    )
    ship(quick.channel, "0", "exit 1", name="rival", constrains=["app <0"])
    ship(quick.channel, "0", "exit 1", name="stranger")
    quick.verify("--record")
    assert "42 extras" in (quick.output / f"logs/verify-{CPU}.log").read_text()
    assert "42 extras" not in (quick.output / f"logs/verify-{GPU}.log").read_text()
    catalog = json.loads((quick.channel / "apex-channel.json").read_text())
    tops = {one["id"]: [*one["packages"]][-1] for one in catalog["variants"] if one["trials"]}
    assert tops.keys() == {CPU, GPU} and all("/app-" in file for file in tops.values())


def test_a_built_channel_passes_with_its_project_gone(quick, tmp_path):
    toy = Toy.create(tmp_path / "toy")
    toy.set_test(f'grep "glue for 2.10" "$PREFIX/share/glue.txt"\n{SUITE}')
    toy.run("build-all", "--to", str(quick.channel))
    shutil.rmtree(toy.root)
    quick.write("earlier.md", "Earlier\n")
    out = quick.verify("--summary", "earlier.md")
    assert quick.rows() == {
        (CPU, "-"): ["passed", "-", "1 passed, 1 skipped", "not run"],
        (GPU, "-"): ["passed on CPU", "-", "1 passed, 1 skipped", "not run"],
    }
    assert re.search(rf"{GPU} +- +passed on CPU .* not run", out)
    assert quick.outcomes(GPU) == {
        **{"install and test": "", "cpu": ""},
        **{"GPU tests": "skipped", "gpu": "skipped"},
    }
    suite = quick.suites()[GPU]
    assert [suite.get(name) for name in ("tests", "failures", "skipped")] == ["4", "0", "2"]
    facts = {one.get("name"): one.get("value") for one in suite.find("properties")}
    assert facts["NVIDIA driver"] == "none" and "Linux" in facts["System"]
    assert [name.split("-")[0] for name in facts if ".conda" in name] == ["app", "glue", "kernel"]
    assert (quick.root / "earlier.md").read_text() == f"Earlier\n{quick.summary()}"
    quick.run("clean")
    assert not (quick.output / "package-cache").exists()


def test_the_build_that_users_get_is_tested_with_the_tests_of_its_dependencies(quick, tmp_path):
    def leaves(name):
        return f"touch {tmp_path}/ran-{name}"

    ship(quick.channel, "cpu_pytorch210_a", leaves("old"), version="1.9", build_number=5)
    ship(quick.channel, "cpu_pytorch210_z", leaves("early"), version="1.10", timestamp=10**12)
    new = {"version": "1.10", "timestamp": 10**12 + 1000, "depends": ["base"]}
    ship(quick.channel, "cpu_pytorch210_m", leaves("new"), **new)
    ship(quick.channel, "0", leaves("base"), name="base")
    ship(quick.channel, "cpu_pytorch210_0", leaves("other"), name="other")
    ship(quick.channel, "cpu_pytorch29_0", leaves("unchosen"))
    quick.verify("--only", "*2.10")
    assert {path.name[4:] for path in tmp_path.glob("ran-*")} == {"new", "base", "other"}


def test_each_failure_is_reported_and_spares_the_others(quick):
    failing = '<testsuite><testcase classname="t" name="bad"><failure/></testcase></testsuite>'
    ship(quick.channel, "cpu_pytorch21_0", "echo 'AssertionError: too slow'; false")
    ship(quick.channel, "cpu_pytorch22_0", f"echo '{failing}' >junit.xml")
    ship(quick.channel, "cpu_pytorch23_0", "echo '<testsu' >junit.xml")
    ship(quick.channel, "cpu_pytorch24_0", depends=["absent"])
    ship(quick.channel, "cpu_pytorch25_0", requires=["absent"])
    ship(quick.channel, "cpu_pytorch26_0")
    assert "AssertionError: too slow" in quick.verify(status=4)
    assert [row[0] for row in quick.rows().values()] == [*["failed"] * 5, "passed"]
    assert [suite.get("failures") for suite in quick.suites().values()] == list("121110")
    for words in ("ended with status 1", "t::bad", "damaged junit.xml", "do not install"):
        assert words in quick.summary()


def test_a_lost_or_altered_file_fails_although_it_is_cached(quick):
    files = [ship(quick.channel, f"cpu_pytorch2{minor}_0") for minor in (1, 2, 3)]
    quick.verify()
    files[0].unlink()
    files[1].write_bytes(files[1].read_bytes()[:-1])
    files[2].write_bytes(files[2].read_bytes().replace(b"metadata", b"metadatA"))
    quick.verify(status=4)
    assert quick.summary().count("does not have the SHA-256 in the index") == 2
    assert f"cannot fetch {files[0].name}" in quick.summary()


def test_a_package_with_no_hash_in_the_index_fails_and_is_not_passed_over(quick):
    ship(quick.channel, "cpu_pytorch21_0")
    file = ship(quick.channel, "cpu_pytorch22_0")
    index = json.loads((path := file.with_name("repodata.json")).read_text())
    del (index["packages"] | index["packages.conda"])[file.name]["sha256"]
    path.write_text(json.dumps(index))
    path.with_suffix(".json.zst").unlink()
    assert "does not have the SHA-256" in quick.verify(status=4)
    assert [row[0] for row in quick.rows().values()] == ["passed", "failed"]


def test_each_environment_is_deleted_before_the_next(quick):
    only_one = 'envs=("$PREFIX"/../../*/env); [ ${#envs[@]} = 1 ] && [ -d "$envs" ]'
    for minor in (1, 2, 3):
        ship(quick.channel, f"cpu_pytorch2{minor}_0", only_one)
    quick.verify("--jobs", "1")
    assert len(quick.rows()) == 3
    assert not (quick.output / ".work").exists()


def test_a_suite_is_ended_at_the_time_limit_with_its_children(quick, tmp_path):
    ship(quick.channel, "cpu_pytorch21_0", f"sleep 600 & echo $! >{tmp_path}/pid; wait")
    assert "time limit of 1 s" in quick.verify("--timeout", "1", status=4)
    assert quick.outcomes("cpu-pytorch2.1") == {"install and test": "failure"}
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_an_interrupt_leaves_no_environment_and_no_earlier_verdict(quick, tmp_path):
    ship(
        quick.channel, "cpu_pytorch21_0", f'[ -z "$HANG" ] || {{ touch {tmp_path}/up; sleep 600; }}'
    )
    quick.verify()
    run = quick.start_verify(HANG="1")
    wait_until(lambda: run.poll() is not None or (tmp_path / "up").exists())
    run.send_signal(signal.SIGTERM)
    run.communicate()
    assert run.returncode == 128 + signal.SIGTERM
    assert not list((quick.output / "verify").iterdir())
    assert not (quick.output / ".work").exists()


def test_require_gpu_wants_a_gpu_and_gpu_tests_that_ran(quick, nvidia_smi):
    ship(quick.channel, "cpu_pytorch210_0")
    ship(quick.channel, "cuda118_pytorch25_0", depends=["__cuda >=12"])
    assert "this machine has no GPU" in quick.verify("--require-gpu", status=4)
    assert [row[0] for row in quick.rows().values()] == ["failed", "failed"]

    nvidia_smi.write_text("#!/bin/sh\necho 'Toy GPU, 80 GB, 570.1'")
    assert "the GPU tests were not run" in quick.verify("--require-gpu", status=4)
    assert [row[0] for row in quick.rows().values()] == ["passed", "failed"]

    quick.verify("--require-gpu", "--only", "cuda*", HAS_GPU="1")
    assert list(quick.rows().values()) == [["passed", "-", "2 passed", "1 passed"]]
    assert "- GPU tests: 1 passed on Toy GPU, 80 GB\n" in quick.summary()
    assert "- NVIDIA driver: 570.1\n" in quick.summary()


def test_a_web_channel_is_read_afresh_and_its_password_is_kept_from_the_tests(quick):
    secret = "planted-secret"
    ship(quick.channel, "cpu_pytorch21_0", "env; false")
    login = f'{{"127.0.0.1": {{"BasicHTTP": {{"username": "me", "password": "{secret}"}}}}}}'
    quick.write("../logins.json", login)
    env = {"RATTLER_AUTH_FILE": str(quick.root.parent / "logins.json")}
    env |= dict.fromkeys(["PREFIX_API_KEY", "AWS_SECRET_ACCESS_KEY"], secret)
    with serve_folder(quick.channel, login=f"me:{secret}") as server:
        command = ["verify", "--channel", f"http://{server.address}"]
        assert "keeps no results" in quick.run(*command, "--record", status=2, **env)
        assert "your credentials" in quick.run(*command, status=6)
        out = quick.run(*command, status=4, **env)
        assert "PREFIX=" in (quick.output / "logs/verify-cpu-pytorch2.1.log").read_text()
        written = [*quick.output.glob("logs/*"), *quick.output.glob("verify/*")]
        assert secret not in out + "".join(file.read_text() for file in written)
        ship(quick.channel, "cpu_pytorch21_1", build_number=1)
        quick.run(*command, **env)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--channel", "absent"], "is not a channel"),
        (["--channel", "http://me:planted@SERVER"], "no password"),
        (["--output", "../a channel é/output"], "would lie in the channel"),
        (["--only", "cp"], 'Did you mean "cp*"?'),
        (["--only", "auto"], "matches no variant"),
        (["--summary", "absent/summary.md"], "--summary takes"),
        (["--torch-index", "http://me:planted@SERVER/whl"], "no password"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(quick, arguments, message):
    ship(quick.channel, "cpu_pytorch210_0")
    with serve_folder(quick.channel) as server:
        error = quick.verify(*(a.replace("SERVER", server.address) for a in arguments), status=2)
    assert not server.requests
    assert message in error and "planted" not in error
    assert not list(quick.root.iterdir())


def test_a_channel_with_no_variant_is_no_pass(quick):
    ship(quick.channel, "h1234_0")
    assert "lists no variant" in quick.verify(status=6)


def test_each_python_imports_every_module_before_its_tests(user, tmp_path):
    modules = {
        "top.py": "",
        "app/__init__.py": "",
        "app/__main__.py": "raise SystemExit(1)",
        "app/tests/test_it.py": "raise SystemExit(1)",
        "app/deep/new.py": "from copy import replace",  # From Python 3.13.
    }
    test = f"python -V >>{tmp_path}/tested"
    ship(user.channel, "cpu_pytorch210_0", test, modules=modules, depends=["python >=3.12,<3.14"])
    assert "cannot import app.deep.new" in user.verify(status=4)
    assert user.rows() == {
        (CPU, "3.12"): ["failed", "2 of 3", "-", "not run"],
        (CPU, "3.13"): ["passed", "3 of 3", "-", "not run"],
    }
    assert re.fullmatch(r"Python 3\.13\.\d+\n", (tmp_path / "tested").read_text())
    assert user.outcomes(f"{CPU}-py3.12")["import app.deep.new"] == "failure"
    assert user.outcomes(f"{CPU}-py3.9") == {"install and test": "skipped"}
    assert f"- {CPU}: 3.9, 3.10, 3.11, 3.14\n" in user.summary()
    user.verify("--python", "3.9", status=6)


@pytest.mark.parametrize(
    ("code", "message"),
    [("import os; os.abort()", "while importing"), ("import os; os._exit(0)", "ended Python")],
)
def test_a_module_that_ends_python_fails(user, code, message):
    ship(user.channel, "cpu_pytorch210_0", modules={"fatal.py": code}, depends=["python"])
    assert message in user.verify("--python", "3.13", status=4)
    assert "import fatal\n" in (user.output / f"logs/verify-{CPU}-py3.13.log").read_text()


def test_rocm_is_tested_beside_condas_pytorch_or_beside_the_wheel(user, tmp_path):
    ship(user.channel, "cpu_0", None, name="pytorch", version="2.8.0", modules={"cpu_torch.py": ""})
    suite = f'python -c "import cpu_torch" || HAS_GPU=1\n{SUITE}'
    modules = {"app.py": "try: import torch\nexcept ImportError: pass"}
    details = {"name": "app-rocm", "requires": ["pytorch 2.8.* cpu*"], "depends": ["python"]}
    ship(user.channel, "rocm63_pytorch28_0", suite, modules=modules, **details)
    user.verify("--python", "3.13")
    assert user.rows()[ROCM, "3.13"][::3] == ["passed on CPU", "not run"]

    wheel = tmp_path / "whl/rocm6.3/torch/torch-2.8.0+rocm6.3-py3-none-any.whl"
    wheel.parent.mkdir(parents=True)
    wheel.with_name("index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    info = {
        "METADATA": "Metadata-Version: 2.1\nName: torch\nVersion: 2.8.0+rocm6.3\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in FAKE_TORCH.items():
            archive.writestr(name, text)
        for name, text in info.items():
            archive.writestr(f"torch-2.8.0+rocm6.3.dist-info/{name}", text)
    index = (tmp_path / "whl").as_uri()
    user.verify("--python", "3.13", "--torch-index", index, PIP_CONFIG_FILE=os.devnull)
    assert user.rows()[ROCM, "3.13"] == ["passed", "1 of 1", "2 passed", "1 passed"]
    assert "1 passed on Radeon &lt;b&gt;" in user.summary()
    assert "````\nToy version: ``` 2.8\n````" in user.summary()
    assert user.suites()[f"{ROCM}-py3.13"].findtext("system-out") == "Toy version: ``` 2.8\n"
