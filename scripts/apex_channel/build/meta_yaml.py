"""conda-build and boa, which build meta.yaml. boa is conda-build with mamba's solver."""

import json
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from apex_channel.net.network import UPSTREAM_CHANNEL, Network
from apex_channel.net.solver import cache_folder
from apex_channel.net.tools import Command, Tools
from apex_channel.util.errors import InputError
from apex_channel.util.files import replacing

PROGRAMS = {"conda-build": "conda-build", "boa": "conda-mambabuild"}
LAUNCHER = Path(__file__).with_name("launcher.py")
# These would bring in the user's conda settings, another environment's modules, or compiler
# options that are in no digest. rattler-build hides them by itself.
FOREIGN_PREFIXES = ("CONDA", "_CONDA", "MAMBA", "PIXI_", "PYTHON", "VIRTUAL_ENV")
FOREIGN_OPTIONS = ("CFLAGS", "CXXFLAGS", "LDFLAGS", "MAKEFLAGS")
OWNER_ONLY = 0o600


class CondaBuild:
    FORM = "meta.yaml"

    def __init__(self, name: str, tools: Tools, network: Network) -> None:
        self._name = name
        self._tools = tools
        self._network = network

    def prepare(
        self, recipe: Path, config: Path, channels: Sequence[str], output: Path, scratch: Path
    ) -> tuple[Command, dict[str, str]]:
        """The command that builds the recipe, and its variables."""
        packages = cache_folder() / "conda-pkgs"
        condarc = scratch / "condarc.yaml"
        with replacing(condarc, OWNER_ONLY) as file:
            file.write(json.dumps(self._settings(packages)).encode())
        programs = self._tools.environment(self._name) / "bin"
        command: Command = [programs / "python", "-I", LAUNCHER, packages]
        command += [programs / PROGRAMS[self._name], recipe]
        command += [f"--exclusive-config-files={config}", f"--output-folder={output}"]
        command += [f"--croot={scratch / 'bld'}", "--no-test", "--override-channels"]
        command += [f"--channel={url}" for url in [*channels, UPSTREAM_CHANNEL]]
        variables = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("CONDA_OVERRIDE_")
            or not (name.startswith(FOREIGN_PREFIXES) or name in FOREIGN_OPTIONS)
        }
        variables |= self._network.variables()
        if not self._network.verifies:  # These would turn the check on again.
            variables.pop("REQUESTS_CA_BUNDLE", None)
            variables.pop("CURL_CA_BUNDLE", None)
        return command, variables | {
            "CONDARC": str(condarc),
            "PATH": os.pathsep.join([str(programs), *os.get_exec_path()]),
            "PYTHONNOUSERSITE": "1",
            "TMPDIR": str(scratch),  # boa leaves files there.
        }

    def turn(self, log: Path) -> AbstractContextManager[None]:
        """These have a package cache of their own, at which the launcher takes turns."""
        return nullcontext()

    def _settings(self, packages: Path) -> dict[str, object]:
        mirrors = [m for m in self._network.mirrors if m.scheme in ("http", "https", "file")]
        if not mirrors:
            raise InputError(
                f"{self._name} cannot read the mirror {self._network.channel}. Add an http, https "
                "or file mirror, or use --builder rattler-build."
            )
        certificates = self._network.certificates
        return {
            # The command names the channel, and only this file has its URL and its password.
            "custom_multichannels": {UPSTREAM_CHANNEL: [mirrors[0].private_url]},
            # boa adds these to the command's channels, in spite of --override-channels.
            "channels": [UPSTREAM_CHANNEL],
            "default_channels": [],
            "channel_priority": "strict",
            "ssl_verify": self._network.verifies and (str(certificates) if certificates else True),
            "pkgs_dirs": [str(packages)],
            "add_pip_as_python_dependency": False,  # As with rattler-build.
            "anaconda_upload": False,
            "register_envs": False,
            "report_errors": False,
            "number_channel_notices": 0,
            "conda_build": {"pkg_format": "2"},  # .conda, where boa would write .tar.bz2.
        }
