"""Installs the real packages beside each kind of real PyTorch, as a user would.

test_install_choices.py puts many more questions to the solvers, with stand-ins.
"""

import json
import os
import re
import shutil
import subprocess

import pytest

from apex_channel import __version__
from patients import Patient, command_for
from releases import copy_channel, cpu_channel, first_channel, gpu_channel, package_cache
from stand_ins import add_pytorch_channels
from toy import CHECKOUT, CPU, Toy, indexed
from users import CLIENTS, User

PYTHON, SITE = "python=3.11", "lib/python3.11/site-packages"
CUDA_PYTHON = "python=3.13"  # A mirror may have the CUDA PyTorch for this one alone.
PIPS_TORCH = "2.13.0"
each_client = pytest.mark.parametrize("client", CLIENTS)


@pytest.fixture
def user(cpu_variant):
    return cpu_variant


@pytest.fixture
def start(request, client, tmp_path):
    """Makes a user who has mapped a copy of this channel, and the others."""

    def start(channel, *others, driver=None):
        mapped = [copy_channel(channel(request), tmp_path), *others]
        return User(client, tmp_path / "home", mapped, package_cache(request), driver)

    yield start
    shutil.rmtree(tmp_path / "home/work", ignore_errors=True)


@pytest.fixture(scope="module")
def pips_torch(request, tmp_path_factory):
    """A folder in which pip has installed PyTorch. That takes a minute, so tests link to it."""
    root = tmp_path_factory.mktemp("pip")
    owner = User("micromamba", root / "home", [], package_cache(request))
    owner.create(PYTHON, "pip")
    install = [owner.prefix / "bin/python", "-m", "pip", "install", "--target", root / "site"]
    subprocess.run([*install, f"torch=={PIPS_TORCH}"], check=True)
    yield root / "site"
    shutil.rmtree(root)


def link_if_absent(source, target):
    if not os.path.lexists(target):
        os.link(source, target)


def forget_the_version(user):
    """As if the user had asked for `pytorch` when this one was the newest: nothing pins it."""
    if user.client == "pixi":
        file, pin, loose = user.folder / "pixi.toml", r"(?m)^pytorch = .*", 'pytorch = "*"'
    else:
        file, pin = user.prefix / "conda-meta/history", r"(?m)^# update specs: .*"
        loose = '# update specs: ["python", "pytorch"]'
    text, count = re.subn(pin, loose, file.read_text())
    assert count == 1
    file.write_text(text)


def build_of(user):
    return json.loads((user.prefix / SITE / "apex/build.json").read_text())


def test_the_variant_passes_its_shipped_suite_and_is_published(user):
    report = user.report()[CPU]
    assert report["result"] == "published"
    assert report["tests"]["passed"] > 0 == report["tests"]["failed"]
    assert report["gpu_tests"]["skipped"] > 0 == report["gpu_tests"]["passed"]


@pytest.mark.slow
def test_verify_passes_on_the_channel_alone(user, tmp_path):
    built = user.report()[CPU]
    channel = shutil.copytree(user.output / "apex-channel", tmp_path / "channel")
    Toy(tmp_path).run("verify", "--channel", str(channel), "--python", built["pythons"][0])
    summary = (tmp_path / "output/verify/summary.md").read_text()
    counts = "{passed} passed, {skipped} skipped".format(**built["tests"])
    assert re.search(rf"{CPU} .* passed .* (\d+) of \1 \| {counts} \| not run", summary)
    assert "PyTorch version: 2.10." in summary and "RuntimeWarning" not in summary
    junit = (tmp_path / "output/verify/junit.xml").read_text()
    assert "import amp_C" in junit and "import apex.optimizers.fused_adam" in junit
    assert "import fused_adam_cuda" in junit


def test_no_package_but_the_pair_pins_pytorch(request):
    records = indexed(cpu_channel(request)).values()
    assert {record["version"] for record in records} == {__version__}
    pins = {
        (record["name"], spec)
        for record in records
        for spec in [*record["depends"], *record.get("constrains", [])]
        if re.match("(pytorch|libtorch) ", spec)
    }
    assert pins == {("apex-pytorch", "pytorch 2.10.* cpu*")}


@pytest.mark.parametrize("client", ["mamba"])
def test_apex_is_added_to_conda_forges_torch_and_the_manuals_code_runs(start):
    user = start(cpu_channel)
    user.create(PYTHON, "pytorch=2.10.*=cpu*")
    assert user.adds_only_ours().startswith("cpu_")
    result = user.trains()
    assert result["versions"] == [__version__] * 2
    assert result["typed"] and not result["add_on"]

    pages = [CHECKOUT / "README.md", *CHECKOUT.glob("docs/using/*.md")]
    blocks = [b for page in pages for b in re.findall(r"(?s)```python\n(.*?)```", page.read_text())]
    whole = [block for block in blocks if not block.startswith("# Part of")]
    assert len(whole) > 3
    script = "import sys\nfor block in sys.argv[1:]: exec(block, {})"
    user.run(user.prefix / "bin/python", "-c", script, *whole)


@pytest.mark.slow
@each_client
def test_pips_torch_stays_and_a_v100_on_driver_580_gets_its_code(start, pips_torch):
    user = start(gpu_channel, driver="13.0")
    user.create(PYTHON, "pip")
    site = user.prefix / SITE
    shutil.copytree(pips_torch, site, copy_function=link_if_absent, dirs_exist_ok=True)
    assert user.adds_only_ours().startswith("cuda129_")
    assert "70-real" in build_of(user)["architectures"]
    assert user.trains()["torch"].startswith(PIPS_TORCH)


@pytest.mark.slow
@each_client
def test_the_pytorch_channels_cuda_build_stays(start, pips_torch, tmp_path):
    # The stand-in has the real one's pins, and leads Python to a PyTorch that computes.
    add_pytorch_channels(tmp_path, files={f"{SITE}/torch.pth": f"{pips_torch}\n"})
    user = start(gpu_channel, tmp_path / "pytorch", tmp_path / "nvidia", driver="12.4")
    channels = ("pytorch", "nvidia", "conda-forge")
    before = user.create(PYTHON, "pytorch", "pytorch-cuda=11.8", channels=channels)
    assert "cuda11.8" in before["pytorch"]
    if user.client != "pixi":  # PyTorch's own line names its channels for that one command.
        user.configure("conda-forge")
    assert user.adds_only_ours().startswith("cuda129_")
    user.trains()


@pytest.mark.slow
@each_client
def test_conda_forges_cuda_torch_stays_though_the_channel_has_only_cpu_builds(start):
    user = start(cpu_channel, driver="12.9")
    assert " cuda129" in user.create(CUDA_PYTHON, "pytorch=2.10.*=cuda129*")["pytorch"]
    forget_the_version(user)
    assert user.adds_only_ours().startswith("cpu_")
    user.trains()


@pytest.mark.slow
@each_client
def test_an_earlier_patch_stays_and_no_driver_still_gives_a_gpu_build(start):
    user = start(gpu_channel)
    user.create(PYTHON, "pytorch=2.7.0=cpu_generic*")
    forget_the_version(user)
    assert user.adds_only_ours().startswith("cuda129_")
    assert (user.prefix / "lib/libapex.so.1").exists()
    assert user.trains()["torch"].startswith("2.7.0")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("client", "driver"), [*((client, None) for client in CLIENTS), ("conda", "12.9")]
)
def test_an_update_from_the_first_release_leaves_pytorch_as_it_is(request, start, driver, tmp_path):
    user = start(first_channel, driver=driver)
    python = CUDA_PYTHON if driver else PYTHON
    before = user.create(python, "apex", channels=("apex-channel", "conda-forge"))
    assert before["apex"].startswith(f"0.1.0 {'cuda129' if driver else 'cpu'}_")
    source, target = gpu_channel(request), user.mapped["apex-channel"]
    Toy(tmp_path).run("promote", "--from", str(source), "--to", str(target))
    after = user.update("apex")
    assert after["apex"].startswith(f"{__version__} cuda129_")
    others = {name: build for name, build in before.items() if "apex" not in name}
    assert {name: after.get(name) for name in others} == others
    assert user.trains()["versions"] == [__version__] * 2


@pytest.mark.slow
@each_client
def test_the_doctors_update_from_the_first_release_leaves_pytorch_too(request, start, tmp_path):
    user = start(first_channel)
    before = user.create(PYTHON, "apex", channels=("apex-channel", "conda-forge"))
    source, target = gpu_channel(request), user.mapped["apex-channel"]
    Toy(tmp_path).run("promote", "--from", str(source), "--to", str(target))
    patient = Patient.of(user.prefix, user.home, user.env)
    report = patient.doctor(before=command_for(patient.driver_doctor(), "apex-outdated"))
    assert report["healthy"] and report["apex"]["build"]["toolkit"] == "cpu"
    assert user.packages()["pytorch"] == before["pytorch"]
