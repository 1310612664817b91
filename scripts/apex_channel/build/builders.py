"""The three builders: rattler-build for recipe.yaml, conda-build and boa for meta.yaml."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from apex_channel.channel.packages import NOARCH
from apex_channel.channel.variant import PLATFORM
from apex_channel.net.network import UPSTREAM_CHANNEL, Network
from apex_channel.net.solver import cache_folder, cache_turn_until
from apex_channel.net.tools import RATTLER_BUILD, Tools
from apex_channel.plan.recipes import Build
from apex_channel.util.errors import BuildError, InputError
from apex_channel.util.files import OWNER_ONLY, replacing
from apex_channel.util.platforms import NATIVE
from apex_channel.util.processes import Command, run_logged

# boa is conda-build with mamba's solver.
PROGRAMS = {"conda-build": "conda-build", "boa": "conda-mambabuild"}
LAUNCHER = Path(__file__).with_name("launcher.py")
# These would bring in the user's conda settings, another environment's modules, or compiler
# options that are in no digest. rattler-build hides them by itself.
FOREIGN_PREFIXES = ("CONDA", "_CONDA", "MAMBA", "PIXI_", "PYTHON", "VIRTUAL_ENV")
FOREIGN_OPTIONS = ("CFLAGS", "CXXFLAGS", "LDFLAGS", "MAKEFLAGS")
# rattler-build logs this once both environments are whole, even if they are empty.
IS_INSTALLED = b"Successfully updated the host environment"
ALWAYS_VERIFIES = (
    ". It checks a channel's certificate even where checking is turned off. If a request failed, "
    "name the certificate's authority in SSL_CERT_FILE."
)


@dataclass(frozen=True)
class Builder:
    tools: Tools
    name: str = RATTLER_BUILD

    def build(
        self,
        recipe: Path,
        build: Build,
        env: Mapping[str, str],
        channels: Sequence[Path],
        scratch: Path,
        log: Path,
    ) -> Path:
        """Builds in `scratch`, and returns the folder that holds the result by subdir."""
        network, is_rattler = self.tools.solver.network, self.name == RATTLER_BUILD
        config, output = scratch / "variant.yaml", scratch / "out"
        # A noarch package may have to run its host's Python.
        variant, platform = build.variant, NATIVE if build.subdir == NOARCH else build.subdir
        # Not the user's own file: each builder reads YAML in a way of its own.
        config.write_text(variant.config(), encoding="utf-8")
        if is_rattler:
            network.rattler_config().save(settings := scratch / "config.toml")
            command, variables = self.tools.rattler_build(config, output)
            command += [f"--config-file={settings}", f"--recipe={recipe}/recipe.yaml"]
            command += [f"--target-platform={platform}", "--test=skip"]
            variables |= network.variables()
        else:
            command, variables = self._conda_build(network, scratch)
            command += [recipe, f"--exclusive-config-files={config}", f"--output-folder={output}"]
            command += [] if platform == NATIVE else [f"--variants={{{PLATFORM}: [{platform}]}}"]
        command += [f"--channel={folder.as_uri()}" for folder in channels]
        command += [f"--channel={network.channel if is_rattler else UPSTREAM_CHANNEL}"]
        # The variant's driver and not this machine's, so that a CUDA PyTorch can be a host
        # requirement anywhere.
        variables["CONDA_OVERRIDE_CUDA"] = variant.cuda or ""
        # Builds take turns at the package cache. The launcher sees to that of the other two.
        with cache_turn_until(cache_folder(), log, IS_INSTALLED) if is_rattler else nullcontext():
            status = run_logged(command, log, scratch, {**variables, **env})
        if status != 0:
            hint = ALWAYS_VERIFIES if is_rattler and not network.verifies else ""
            raise BuildError(f"{self.name} ended with status {status}{hint}")
        return output

    def _conda_build(self, network: Network, scratch: Path) -> tuple[Command, dict[str, str]]:
        packages, condarc = cache_folder() / "conda-pkgs", scratch / "condarc.yaml"
        with replacing(condarc, OWNER_ONLY) as file:
            file.write(json.dumps(self._settings(network, packages)).encode())
        programs = self.tools.program(self.name)
        command: Command = [programs / "python", "-I", LAUNCHER, packages]
        command += [programs / PROGRAMS[self.name], f"--croot={scratch / 'bld'}"]
        variables = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("CONDA_OVERRIDE_")
            or not (name.startswith(FOREIGN_PREFIXES) or name in FOREIGN_OPTIONS)
        }
        variables |= network.variables()
        if not network.verifies:  # These would turn the check on again.
            variables.pop("REQUESTS_CA_BUNDLE", None)
            variables.pop("CURL_CA_BUNDLE", None)
        return [*command, "--no-test", "--override-channels"], variables | {
            "CONDARC": str(condarc),
            "PATH": os.pathsep.join([str(programs), *os.get_exec_path()]),
            "PYTHONNOUSERSITE": "1",
            "TMPDIR": str(scratch),  # boa leaves files there.
        }

    def _settings(self, network: Network, packages: Path) -> dict[str, object]:
        mirrors = [one for one in network.mirrors if one.scheme in ("http", "https", "file")]
        if not mirrors:
            raise InputError(
                f"{self.name} cannot read the mirror {network.channel}. Add an http, https "
                "or file mirror, or use --builder rattler-build."
            )
        certificates = network.certificates
        return {
            # The command names the channel, and only this file has its URL and its password.
            "custom_multichannels": {UPSTREAM_CHANNEL: [mirrors[0].private_url]},
            # boa adds these to the command's channels, in spite of --override-channels.
            "channels": [UPSTREAM_CHANNEL],
            "default_channels": [],
            "channel_priority": "strict",
            "ssl_verify": network.verifies and (str(certificates) if certificates else True),
            "pkgs_dirs": [str(packages)],
            "add_pip_as_python_dependency": False,  # As with rattler-build.
            "anaconda_upload": False,
            "register_envs": False,
            "report_errors": False,
            "number_channel_notices": 0,
            "conda_build": {"pkg_format": "2"},  # .conda, where boa would write .tar.bz2.
        }
