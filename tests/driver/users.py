"""Someone who keeps one environment with conda, mamba, micromamba or pixi."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from toy import SHARED_CACHE

CLIENTS = ("conda", "mamba", "micromamba", "pixi")
OURS = {"apex", "libapex", "libapex-cpu", "libapex-torch", "libapex-upgrade"}
TRAINING = """
import amp_C
import importlib.metadata, importlib.resources, importlib.util, json
import torch
import apex
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), FusedLayerNorm(32), torch.nn.Linear(32, 1))
optimizer = FusedAdam(model.parameters(), lr=1e-2)
inputs = torch.randn(64, 8)
losses = []
for _ in range(200):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(json.dumps({
    "losses": losses,
    "torch": torch.__version__,
    "versions": [apex.__version__, importlib.metadata.version("apex")],
    "typed": importlib.resources.files("apex").joinpath("py.typed").is_file(),
    "add_on": bool(importlib.util.find_spec("fused_adam_cuda")),
}))
"""


def clean_variables(home):
    """Those of a user with this home and no active environment."""
    activation = ("CONDA", "MAMBA", "PIXI", "PYTHON", "XDG")
    env = {name: value for name, value in os.environ.items() if not name.startswith(activation)}
    if "SSL_CERT_FILE" in env:  # mamba alone does not read that variable.
        env["MAMBA_SSL_VERIFY"] = env["SSL_CERT_FILE"]
    return env | {"HOME": str(home)}


class User:
    """`mapped` are folders that stand for the channels of their names.

    `cache` is a package cache for real packages. Without it they must all be stand-ins.
    """

    def __init__(self, client, home, mapped, cache=None, driver=None):
        self.client, self.home, self.driver, self.is_real = client, home, driver, bool(cache)
        self.mapped = {folder.name: folder for folder in mapped}
        self.folder = home / "work"
        self.folder.mkdir(parents=True)
        self.prefix = self.folder / (".pixi/envs/default" if client == "pixi" else "env")
        self.env = clean_variables(home) | {
            "CONDA_OVERRIDE_CUDA": driver or "",
            "CONDA_PKGS_DIRS": str(cache or home / "pkgs"),
            "RATTLER_CACHE_DIR": str(SHARED_CACHE if cache else home / "rattler"),
            "PIXI_EXE": os.environ.get("PIXI_EXE") or shutil.which("pixi") or "pixi",
            "OMP_NUM_THREADS": "1",
        }

    def configure(self, *channels):
        settings = {
            "channels": channels,
            "default_channels": [],
            "custom_channels": {name: path.parent.as_uri() for name, path in self.mapped.items()},
            # With pip installed, mamba would run the empty python.
            "add_pip_as_python_dependency": self.is_real,
            "notify_outdated_conda": False,
        }
        if not self.is_real:  # Even a name that a client failed to map stays on this machine.
            settings["channel_alias"] = (self.home / "nowhere").as_uri()
        lines = (f"{key}: {json.dumps(value)}\n" for key, value in settings.items())
        (self.home / ".condarc").write_text("".join(lines))
        if self.is_real:  # An unmapped name would be looked up in public.
            listing = "--show" if self.client == "conda" else "list"
            shown = self.run(self.client, "config", listing, "custom_channels")
            assert all(path.parent.as_uri() in shown for path in self.mapped.values())

    def run(self, *command):
        result = subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def _location(self, name):
        """pixi knows no mapping."""
        return self.mapped[name].as_uri() if name in self.mapped else name

    def create(self, *specs, channels=("conda-forge",)):
        """The channels stay in the user's configuration, but for ours."""
        if self.client != "pixi":
            self.configure(*(name for name in channels if name != "apex-channel"))
            return self._change("create", *(f"--channel={name}" for name in channels), *specs)
        (self.folder / "pixi.toml").write_text(
            f"[workspace]\nchannels = {json.dumps([*map(self._location, channels)])}\n"
            'platforms = ["linux-64"]\n'
            + (f'[system-requirements]\ncuda = "{self.driver}"\n' if self.driver else "")
        )
        return self._change("add", *specs)

    def install(self, *specs):
        """The README's line. Returns what is installed afterwards."""
        if self.client != "pixi":
            return self._change("install", "-c", "apex-channel", *specs)
        ours = self._location("apex-channel")
        if ours not in (self.folder / "pixi.toml").read_text():
            self.run(self.env["PIXI_EXE"], "workspace", "channel", "add", ours)
        return self._change("add", *specs)

    def update(self, *specs):
        if self.client == "pixi":  # Its `update` stays within the manifest's versions.
            return self._change("upgrade", *specs)
        return self._change("update", "-c", "apex-channel", *specs)

    def _change(self, verb, *words):
        if self.client == "pixi":
            self.run(self.env["PIXI_EXE"], verb, *words)
        else:
            self.run(self.client, verb, "--yes", "--prefix", self.prefix, *words)
        return self.packages()

    def packages(self):
        """`version build` of each, by name."""
        files = (file.stem.rsplit("-", 2) for file in self.prefix.glob("conda-meta/*.json"))
        return {name: f"{version} {build}" for name, version, build in files}

    def files(self):
        """What shows that a file has been written. Python and the clients rewrite a few."""
        paths = (Path(top, name) for top, _, names in os.walk(self.prefix) for name in names)
        kept = (p for p in paths if p.suffix != ".pyc" and p.parent.name != "conda-meta")
        return {path: (stat.st_size, stat.st_mtime_ns) for path in kept if (stat := path.lstat())}

    def adds_only_ours(self):
        """Installs apex, and returns its build."""
        packages, files = self.packages(), self.files()
        after = self.install("apex")
        assert {name: after.get(name) for name in packages} == packages
        assert after.keys() - packages.keys() <= OURS
        now = self.files()
        assert [path for path in files if now.get(path) != files[path]] == []
        return after["apex"].split()[1]

    def trains(self):
        result = json.loads(self.run(self.prefix / "bin/python", "-c", TRAINING))
        assert result["losses"][-1] < result["losses"][0] / 100
        return result
