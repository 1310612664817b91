"""What the README's line changes in an environment that has a PyTorch, and what an update does.

The packages are empty stand-ins. Ours have the pins of the real recipes, or those of release 0.1.0.
test_install.py asks the same of real ones.
"""

import shutil

import pytest

from apex_channel import __version__
from bare_channels import update_indexes
from stand_ins import add_package, add_pytorch_channels, add_rendered, render_recipes
from users import CLIENTS, User

VARIANTS = {"cpu": "2.10", "cuda126": "2.7", "cuda129": "2.10", "cuda130": "2.10"}


def add_pytorch(channel, *versions):
    for version in versions:
        for flavour, number in (("cpu", 100), ("cuda129", 300), ("cuda130", 300)):
            build, needs = f"{flavour}_mkl_{number}", ["__cuda"] * (flavour != "cpu")
            exactly = f"{version} {build}"
            add_package(channel, "libtorch", version, build, number, needs, [f"pytorch {exactly}"])
            needs = [*needs, "python", f"libtorch {exactly}"]
            add_package(channel, "pytorch", version, build, number, needs)
    update_indexes(channel)


def add_first_release(channel):
    binding = "pytorch210_h79a040d3"
    libtorch = ["libtorch >=2.10.0,<2.11.0a0"]
    add_package(channel, "libapex-torch", "0.1.0", f"{binding}_0", 0, libtorch)
    add_package(channel, "libapex", "0.1.0", "cuda129_h1_0", 0, ["__cuda >=12"])
    for toolkit, number in (("cpu", 0), ("cuda129", 229)):
        needs = ["python >=3.9", f"pytorch 2.10.* {toolkit}*", f"libapex-torch ==0.1.0 {binding}_*"]
        needs += ["libapex ==0.1.0 cuda129_h1_*", "__cuda"] * (toolkit != "cpu")
        build, rivals = f"{toolkit}_pytorch210_h1_{number}", ["apex-rocm <0.0a0"]
        add_package(channel, "apex", "0.1.0", build, number, needs, rivals)


@pytest.fixture(scope="module")
def channels(tmp_path_factory):
    """Folders by the names that tests use. The last part of each is the name of a channel."""
    root = tmp_path_factory.mktemp("channels")
    ours = {name: root / name / "apex-channel" for name in ("new", "cpu", "old", "both")}
    everything = render_recipes(lambda v: VARIANTS.get(v.toolkit) == v.pytorch)
    add_rendered(ours["cpu"], render_recipes(lambda v: (v.toolkit, v.pytorch) == ("cpu", "2.10")))
    for name in ("new", "both"):
        add_rendered(ours[name], everything)
    for name in ("old", "both"):
        add_first_release(ours[name])
    for channel in ours.values():
        update_indexes(channel)
    forges = {name: root / name / "conda-forge" for name in ("then", "now")}
    for forge in forges.values():
        add_package(forge, "python", "3.11.9")
        add_package(forge, "numpy", "2.0.0", depends=["python"])
        add_pytorch(forge, "2.1.0", "2.10.0")
    add_pytorch(forges["now"], "2.10.1", "2.13.0", "2.99.0")
    add_pytorch_channels(root)
    return ours | forges | {name: root / name for name in ("pytorch", "nvidia")}


@pytest.fixture(params=CLIENTS)
def start(request, channels, tmp_path):
    """Makes a user, whose channels are copies."""

    def start(*names, driver=None):
        copies = [tmp_path / "channels" / channels[name].name for name in names]
        for name, copy in zip(names, copies, strict=True):
            shutil.copytree(channels[name], copy)
        return User(request.param, tmp_path / "home", copies, driver=driver)

    return start


def later(user, *folders):
    """Brings the user's channels up to date."""
    for folder in folders:
        shutil.rmtree(user.mapped[folder.name])
        shutil.copytree(folder, user.mapped[folder.name], copy_function=shutil.copy)
    shutil.rmtree(user.home / "pkgs/cache", ignore_errors=True)


@pytest.mark.parametrize(
    ("pytorch", "driver", "ours", "toolkit"),
    [
        pytest.param(None, "13.0", "both", "cuda129", id="pip's, on driver 580"),
        pytest.param("2.10.0 cpu*", None, "both", "cuda129", id="an earlier patch, and no driver"),
        pytest.param("2.10.0 cuda129*", "12.9", "cpu", "cpu", id="only the CPU variant"),
        pytest.param("2.10.0 cuda130*", "13.0", "new", "cuda129", id="CUDA 13's"),
        pytest.param("2.1.0 cpu*", "11.8", "new", "cuda129", id="the oldest"),
    ],
)
def test_only_our_packages_are_added(start, channels, pytorch, driver, ours, toolkit):
    user = start("then", ours, driver=driver)
    # Asked for python itself, micromamba adds pip, and would then run the empty python.
    user.create("numpy", *[f"pytorch {pytorch}"] * bool(pytorch))
    later(user, channels["now"])
    assert user.adds_only_ours().startswith(f"{toolkit}_")
    assert user.packages()["apex"].startswith(f"{__version__} ")


def test_a_torch_that_was_asked_for_by_name_alone_is_not_updated(start, channels):
    user = start("then", "both")
    assert user.create("pytorch")["pytorch"].startswith("2.10.0 cpu")
    later(user, channels["now"])
    assert user.adds_only_ours().startswith("cuda129_")


def test_the_pytorch_channels_cuda_build_stays(start):
    user = start("now", "both", "pytorch", "nvidia", driver="12.4")
    before = user.create(
        "pytorch", "pytorch-cuda=11.8", channels=("pytorch", "nvidia", "conda-forge")
    )
    assert "cuda11.8" in before["pytorch"]
    if user.client != "pixi":  # PyTorch's own line names them for that one command.
        user.configure("conda-forge")
    assert user.adds_only_ours().startswith("cuda129_")


def test_a_login_node_keeps_a_cuda_torch_with_no_other_channel(start):
    user = start("now", "both", driver="12.9")
    user.create("pytorch 2.10.0 cuda129*")
    if user.client != "pixi":  # pixi refuses to install for a driver that is not there.
        user.configure()
        user.env["CONDA_OVERRIDE_CUDA"] = ""
    assert user.adds_only_ours().startswith("cuda129_")


@pytest.mark.parametrize(
    ("driver", "asked", "ours"),
    [(None, [], "both"), ("12.9", [], "new"), ("12.9", ["pytorch"], "both")],
)
def test_an_update_from_the_first_release_leaves_pytorch_as_it_is(
    start, channels, driver, asked, ours
):
    user = start("then", "old", driver=driver)
    before = user.create("apex", *asked, channels=("apex-channel", "conda-forge"))
    assert before["apex"].startswith("0.1.0 ")
    later(user, channels["now"], channels[ours])
    after = user.update("apex")
    assert after["apex"].startswith(f"{__version__} cuda129_")
    for name in ("python", "pytorch", "libtorch"):
        assert after[name] == before[name]
    # The old binding does not hold PyTorch back.
    moved = user.install("pytorch=2.13")
    assert moved["pytorch"].startswith("2.13.0 ") and moved["apex"] == after["apex"]


@pytest.mark.parametrize("start", ["conda"], indirect=True)
def test_a_tested_pair_can_be_left_for_a_release_that_has_none(start):
    user = start("now", "new")
    before = user.create("apex-pytorch", channels=("apex-channel", "conda-forge"))
    assert before["pytorch"].startswith("2.10.")
    user.run("conda", "remove", "--force", "--yes", "--prefix", user.prefix, "apex-pytorch")
    after = user.install("pytorch=2.99")
    assert after["pytorch"].startswith("2.99.") and after["apex"] == before["apex"]


@pytest.mark.parametrize("start", ["conda", "mamba"], indirect=True)
def test_asking_for_this_release_keeps_the_gpu_and_a_named_pytorch(start, channels):
    user = start("then", "old", driver="12.9")
    before = user.create("apex", channels=("apex-channel", "conda-forge"))
    later(user, channels["now"], channels["both"])
    after = user.install(f"apex>={__version__}", "pytorch=2.10.0")
    assert after["apex"].startswith(f"{__version__} cuda129_")
    assert after["pytorch"] == before["pytorch"]
    assert "pytorch" in user.update("--all")


def test_a_user_can_change_to_the_cpu_build_and_back(start):
    user = start("then", "both", driver="12.9")
    before = user.create("pytorch", "apex", channels=("apex-channel", "conda-forge"))
    for toolkit in ("cpu", "cuda130"):
        after = user.install(f"apex=*={toolkit}*")
        assert after["apex"].startswith(f"{__version__} {toolkit}_")
        assert after["pytorch"] == before["pytorch"]
