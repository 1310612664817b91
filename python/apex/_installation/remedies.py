"""Chooses the command that mends each kind of fault.

Only `mend_torch` and `bring_torch` touch PyTorch, and they are for one that apex cannot import.
"""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from apex._build import Build
from apex._fit import OLDEST_TORCH, Torch, other_backend, too_old
from apex._installation import interpreter
from apex._installation.environment import Copy, Environment, Record, is_within
from apex._installation.machine import Machine, entries, is_same
from apex._installation.shell import SOME_INDEX, Shell, chain, export, line, preconditions
from apex._installation.toolkits import DEFAULT, catalog, pypi_torch_limit, runs_on

PAIR = "apex-pytorch"


@dataclass
class Remedies:
    env: Environment
    machine: Machine
    shell: Shell
    torch: Torch | None

    def hide(self, copy: Copy, keeping: Copy | None = None) -> str:
        """Take a torch or an apex out of Python's sight, and lose no file of the user's."""
        is_alone = not (keeping and is_same(keeping.entry, copy.entry))
        rest = [entry for entry in entries("PYTHONPATH") if not is_same(entry, copy.entry)]
        if is_alone and rest != entries("PYTHONPATH") and not is_same(copy.entry, "."):
            return export("PYTHONPATH", rest)
        is_users = is_same(copy.entry, self.env.facts["user_site"])
        if is_users and is_alone:  # Other environments may need it.
            return "export PYTHONNOUSERSITE=1"
        if copy.record and not copy.from_pip and copy.conda_prefix == self.env.conda:
            return self.shell.conda_remove(copy.record["name"])
        if copy.from_pip and (is_users or is_within(copy.entry, self.env.prefix)):
            return self.shell.pip("uninstall", "-y", copy.name)
        names = (copy.entry / f"{copy.name}_{number}{copy.path.suffix}" for number in count(1))
        return line("mv", copy.path, next(name for name in names if not os.path.lexists(name)))

    def reinstall(self, *names: str) -> str:
        """Install the very same conda packages again."""
        records = [record for name in names if (record := self.env.record(name))]
        return self.shell.conda_reinstall(records, self._driver_of_torch)

    @property
    def _driver_of_torch(self) -> str | None:
        """conda-forge's CUDA build of PyTorch installs only where the solver sees a driver."""
        build = (self.env.record("pytorch") or {}).get("build", "")
        named = re.match(r"cuda([0-9]+)([0-9])", build)
        return named and self._told(self.machine.cuda or f"{named[1]}.{named[2]}")

    def _told(self, cuda: str | None) -> str | None:
        """Return this CUDA version, unless the solver finds it out by itself."""
        sees_it = self.machine.driver.gpus and "CONDA_OVERRIDE_CUDA" not in os.environ
        return None if sees_it and self.env.manager != "pixi" else cuda

    def mend_torch(self) -> str:
        """For a PyTorch that is absent, too old, or does not load."""
        env, torch, copy = self.env, self.torch, self.env.torch
        record = env.record("pytorch")
        if env.intruding_torch:
            return self.hide(env.intruding_torch, env.apex)
        if not (copy and torch):
            return self.reinstall("pytorch", "libtorch") if record else self.bring_torch()
        # Each run of pip removes one of the distributions that share the folder.
        uninstall = chain(*[self.shell.pip("uninstall", "-y", "torch")] * len(copy.distributions))
        if record and copy.record and self._is_condas(copy, record):
            if too_old(torch._replace(version=record["version"])):
                command = self._conda_torch()
            else:  # pip removes libtorch's files too, through the links that lead to them.
                command = self.reinstall("pytorch", "libtorch")
            return chain(uninstall if copy.from_pip else None, command)
        names = [name for name in ("pytorch", "libtorch") if copy.record and env.record(name)]
        return chain(
            uninstall if len(copy.distributions) > 1 else None,
            self.shell.conda_remove(*names) if names else None,
            self._pip_torch() if too_old(torch) else self._pip_torch_again(copy),
        )

    def _is_condas(self, copy: Copy, record: Record) -> bool:
        """Whoever put pip's GPU build over conda's CPU build wanted the GPU."""
        is_gpus = bool(self.torch and (self.torch.cuda or self.torch.hip))
        return not (copy.from_pip and is_gpus and "cpu" in record["build"])

    def bring_torch(self) -> str:
        """For an environment that has none."""
        return self._conda_torch() if self._uses_conda and not self._is_amd else self._pip_torch()

    @property
    def _is_amd(self) -> bool:
        return self.env.backend == "rocm" or any(b.backend == "rocm" for b in self.gpu_builds())

    def _conda_torch(self) -> str:
        cuda = self._told(self.machine.cuda)
        # conda holds on to a version that it was once asked for.
        newer = [f"pytorch>={OLDEST_TORCH}"] * bool(self.env.record("pytorch"))
        return self.shell.conda_install(*[PAIR] * self._uses_conda, *newer, cuda=cuda)

    def _pip_torch(self) -> str:
        limit = None if self._is_amd else pypi_torch_limit(self.machine)
        spec = f"torch>={OLDEST_TORCH}{limit or ''}"
        if self.env.torch and self.env.torch.is_pixis:
            return self.shell.pixi_pypi(spec)
        command = self.shell.pip("install", spec)
        return f"{command} --index-url {SOME_INDEX}" if limit is None else command

    def _pip_torch_again(self, copy: Copy) -> str:
        if copy.is_pixis:
            return self.shell.conda_reinstall([{"name": "torch"}])
        if not copy.from_pip:
            return self._pip_torch()
        version = copy.from_pip[-1].stem.split("-")[1]
        index = "" if re.fullmatch(r"[0-9.]+", version) else f" --index-url {SOME_INDEX}"
        # The second command adds what PyTorch needs and lacks, and moves nothing that will do.
        return chain(
            self.shell.pip("install", "--force-reinstall", "--no-deps", f"torch=={version}")
            + index,
            self.shell.pip("install", f"torch=={version}") + index,
        )

    @property
    def _uses_conda(self) -> bool:
        """Whether apex is conda's to install: it has done so before, or nobody has."""
        env = self.env
        return bool(env.package or (env.conda and not (env.apex and env.apex.from_pip)))

    @property
    def _version(self) -> str:
        is_current = self.env.apex and not self.env.is_outdated
        own = Copy("apex", Path(__file__).parents[1])
        return (self.env.apex if self.env.apex and is_current else own).version

    def mend_apex(self) -> str:
        """Install the same apex again."""
        env, build = self.env, self.env.build
        if build and self.torch and other_backend(self.torch, build):
            return self.install()
        if env.package:
            toolkit = env.package["build"].partition("_")[0]
            # No versions: conda would hold on to them at the next update.
            libraries = ["libapex-cpu", *["libapex"] * (toolkit != "cpu")]
            return self.shell.conda_apex(toolkit, *libraries, again=True)
        if not build or self._uses_conda:
            return self.install()
        if build.packaging == "sdist":
            return self.shell.sdist(self._version)
        return self.shell.wheel(self._version, build.toolkit)

    def gpu_builds(self) -> list[Build]:
        """Return those that go with this PyTorch and would run here, best first."""
        torch, machine = self.torch, self.machine
        if torch and (torch.cuda or torch.hip):
            builds = [b for b in catalog() if b.backend != "cpu" and not other_backend(torch, b)]
        else:
            is_amd = not (torch or machine.cuda) and machine.amd
            builds = [b for b in catalog() if b.backend == ("rocm" if is_amd else "cuda")]
        return [build for build in builds if runs_on(build, machine)]

    def _offered(self, builds: list[Build]) -> Build | None:
        version = None if self._uses_conda else self._version
        return next((build for build in builds if self.shell.offers(build.toolkit, version)), None)

    def gpu_build(self) -> str | None:
        """Install an apex for the GPUs. None if there is none, or the channel lacks it."""
        best = self._offered(self.gpu_builds())
        return best and self._switch_to(best)

    def install(self) -> str:
        """Install the best apex for this PyTorch and this machine, be it the one for the CPU."""
        builds = [*self.gpu_builds(), *(build for build in catalog() if build.backend == "cpu")]
        if self.env.is_outdated:  # It keeps the toolkit that it has.
            builds.sort(key=lambda build: build.toolkit != self.env.toolkit)
        return self._switch_to(self._offered(builds) or builds[0])

    def _switch_to(self, build: Build) -> str:
        env, shell = self.env, self.shell
        if not self._uses_conda:
            return shell.wheel(self._version, build.toolkit)
        if not env.package:
            return shell.conda_apex(build.toolkit, is_plain=build.toolkit == DEFAULT)
        # These would rule the new build out, or take PyTorch along to its toolkit.
        in_the_way = [PAIR] * bool(env.record(PAIR))
        if (env.package["name"] == "apex-rocm") != (build.backend == "rocm"):
            in_the_way.append(env.package["name"])
        # pixi keeps only what its manifest asks for.
        is_loose = env.manager == "pixi" and (env.record(PAIR) or env.is_outdated)
        return chain(
            self.keep_torch() if is_loose else None,
            shell.conda_remove(*in_the_way) if in_the_way else None,
            shell.conda_apex(build.toolkit),
        )

    def keep_torch(self) -> str | None:
        """Ask for the PyTorch that conda has installed, so that it stays when nothing needs it."""
        record = self.env.record("pytorch")
        return self.shell.conda_keep(record, self._driver_of_torch) if record else None


def at_import(culprit: str, torch: Torch | None) -> str:
    """Return the loader's advice. It leaves the driver alone, so the doctor's may be better."""
    env = Environment(sys.executable, Path(sys.prefix), interpreter.facts())
    torch = torch or (env.torch.as_torch() if env.torch else None)
    remedies = Remedies(env, Machine(), Shell(env, None), torch)
    command = remedies.mend_torch() if culprit == "torch" else remedies.mend_apex()
    return " ".join([*preconditions(command), f"To mend it, run:\n    {command}"])
