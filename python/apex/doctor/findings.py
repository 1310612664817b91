"""Judges the facts. Causes come before their effects, so findings are mended from the top."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from apex._fit import Torch, other_backend, too_old
from apex._installation.environment import Copy, Environment, is_within
from apex._installation.machine import Gpu, Machine, entries, is_same
from apex._installation.remedies import PAIR, Remedies
from apex._installation.shell import Shell, chain, export, line
from apex._installation.toolkits import code_for, driver_needed, in_cmake_form, is_older, runs_on
from apex.doctor import libraries
from apex.doctor.child import TOO_SLOW, Answers

TOLERANCE = 1e-4  # fp32 is some hundred times closer.
ASKED_FOR_CUDA = "CONDA_OVERRIDE_CUDA asks for CUDA"
# Their commands bring a build that suits the GPUs, so the present one is not judged by them.
REPLACING = ("no-apex", "apex-outdated", "torch-mismatch")


class Finding(NamedTuple):
    id: str
    problem: str
    command: str | None  # None if nothing that a user can run would mend it.


class Examination:
    def __init__(self, env: Environment, machine: Machine, shell: Shell, answers: Answers) -> None:
        self.env, self.machine, self.answers = env, machine, answers
        on_disk = env.torch.as_torch() if env.torch else None
        self.torch = Torch(*answers["torch"]) if "torch" in answers else on_disk
        self.torch_code = in_cmake_form(answers.get("torch_code", []))
        self.remedies = Remedies(env, machine, shell, self.torch)

    def failure(self, stage: str) -> str | None:
        """Return why "torch", "apex" or "kernels" failed, if that was the stage reached."""
        reached = next((s for s in ("torch", "apex", "kernels") if s not in self.answers), None)
        if stage != reached:
            return None
        return self.answers.get(f"{stage}_failure") or self.answers.get("ended")

    def findings(self) -> list[Finding]:
        found = [*self._library_path(), *self._dangling_links(), *self._apex(), *self._torch()]
        if not any(finding.id in REPLACING for finding in found):
            found += self._apex_on_gpus()
        found += self._torch_on_gpus()
        if failure := self.machine.driver.failure:
            advice = "Have it reloaded, or restart the machine."
            if self.machine.is_wsl:
                advice = "Run `wsl --shutdown` in Windows, and start WSL again."
            problem = f"The NVIDIA driver does not start: {failure}. {advice}"
            found.append(Finding("driver-broken", problem, None))
        # A failure that a finding above may explain gets no command of its own.
        ids = {finding.id for finding in found}
        explains_torch = ids & {"library-path", "two-torches"} or (
            self.torch and too_old(self.torch)
        )
        if self.env.torch and not explains_torch and (failure := self.failure("torch")):
            problem = f"`import torch` fails: {_first_line(failure)}"
            if failure.startswith(TOO_SLOW):  # It may be sound, on a slow disk.
                return [
                    Finding("torch-broken", f"{problem}. Try a longer --timeout.", None),
                    *found,
                ]
            return [Finding("torch-broken", problem, self.remedies.mend_torch()), *found]
        harmless = {"dangling-links", *["two-torches"] * self.is_torch_usable}
        return found if ids - harmless else [*found, *self._failures()]

    @property
    def is_torch_usable(self) -> bool:
        return bool("torch" in self.answers and self.torch and not too_old(self.torch))

    def _library_path(self) -> Iterator[Finding]:
        machine, path = self.machine, entries("LD_LIBRARY_PATH")
        problems = []
        if machine.better_path is not None:
            path = machine.better_path
            problems.append(
                f"The driver's own library, {machine.driver.library}, is not the libcuda.so.1 that "
                "programs find, so they see no GPU."
            )
        if found := libraries.overridden(self.env, self.answers.get("libraries", [])):
            folders = list(dict.fromkeys(str(file.parent) for file in found))
            problems.append(
                f"LD_LIBRARY_PATH puts {' and '.join(folders)} before the environment's own "
                f"{', '.join(file.name for file in found)}."
            )
            driver = os.path.dirname(machine.driver.library or os.devnull)
            if any(is_same(folder, driver) for folder in folders):  # That folder has to stay.
                path = [*dict.fromkeys(str(own.parent) for own in found.values()), *path]
            else:
                names = [file.name for file in found]
                path = [
                    entry
                    for entry in path
                    if is_same(entry, driver)
                    or is_within(entry or ".", self.env.prefix)
                    or not any(os.path.exists(os.path.join(entry, name)) for name in names)
                ]
        if problems:
            yield Finding("library-path", " ".join(problems), export("LD_LIBRARY_PATH", path))

    def _dangling_links(self) -> Iterator[Finding]:
        if not (links := libraries.dangling_links(self.env)):
            return
        targets = {link: libraries.stand_in(link) for link in links}
        lost = [link for link in links if not targets[link]]
        # Programs load a library by its numbered name, so that one has to come back.
        owners = libraries.conda_owners(self.env, [link for link in lost if link.suffix != ".so"])
        returning = tuple(link.name.partition(".so")[0] + ".so" for link in owners)
        useless = [link for link in lost if not link.name.startswith(returning)]
        command = chain(
            *(line("ln", "-sfn", target, link) for link, target in targets.items() if target),
            line("rm", *useless) if useless else None,
            self.remedies.reinstall(*sorted(set(owners.values()))) if owners else None,
        )
        shown = ", ".join(f"{link} -> {os.readlink(link)}" for link in links)
        yield Finding("dangling-links", f"These links lead nowhere: {shown}.", command)

    def _apex(self) -> Iterator[Finding]:
        env, remedies = self.env, self.remedies
        first = env.apexes[0] if env.apexes else None
        if first and first is not env.apex:
            problem = f"`import apex` finds {first.path}, which is not "
            if env.apex:
                command = remedies.hide(first, env.apex)
                yield Finding("another-apex", f"{problem}the one in {env.apex.path}.", command)
                return
            install = remedies.mend_apex() if env.package else self._install()
            command = chain(remedies.hide(first, env.torch), install)
            yield Finding("another-apex", f"{problem}this project's.", command)
        elif not first:
            command = remedies.mend_apex() if env.package else self._install()
            yield Finding("no-apex", f"apex is not installed in {env.prefix}.", command)
        elif env.is_outdated:
            problem = f"apex {first.version} fits only the PyTorch that it was built for."
            yield Finding("apex-outdated", f"{problem} Later ones fit any.", remedies.install())
        elif missing := env.missing_libraries:
            problem = f"The apex in {first.path} lacks {' and '.join(missing)}."
            yield Finding("apex-broken", problem, remedies.mend_apex())

    def _install(self) -> str:
        """Install apex, and a PyTorch if there is no trace of one."""
        env, remedies = self.env, self.remedies
        if env.torch or env.record("pytorch"):
            return remedies.install()
        torch = remedies.bring_torch()
        return torch if PAIR in torch else chain(torch, remedies.install())

    def _torch(self) -> Iterator[Finding]:
        env, copy, mend = self.env, self.env.torch, self.remedies.mend_torch
        if not (copy and self.torch):
            # Without apex, the command that installs it brings PyTorch too.
            if env.apex or env.record("pytorch"):
                yield Finding("no-torch", f"PyTorch is not installed in {env.prefix}.", mend())
            return
        if problem := too_old(self.torch):
            yield Finding("torch-mismatch", problem, mend())
        elif problem := other_backend(self.torch, env.build):
            yield Finding("torch-mismatch", problem, self.remedies.install())
        elif env.backend == "rocm" and self.answers.get("hip_runtime", "not asked") is None:
            problem = f"PyTorch {self.torch.version} is built for ROCm, but loads no HIP runtime"
            yield Finding("torch-broken", f"{problem}, which apex takes from it.", mend())
        if env.intruding_torch and not self.is_torch_usable:
            second = env.torches[1]
            problem = f"PyTorch {copy.version} in {copy.path} hides {second.version} in"
            yield Finding("two-torches", f"{problem} {second.path}.", mend())
        elif (problem := _written_twice(copy)) and self.is_torch_usable:
            advice = (
                "It imports, so no command is given. But packages that were built for the other "
                "one may fail, and removing or updating either one damages what is left."
            )
            yield Finding("two-torches", f"{problem} {advice}", None)
        elif problem:
            yield Finding("two-torches", problem, mend())

    def _apex_on_gpus(self) -> Iterator[Finding]:
        env, machine, torch, build = self.env, self.machine, self.torch, self.env.build
        gpus, name = machine.driver.gpus, f"apex for {env.toolkit}"
        if build and is_older(machine.glibc, build.glibc):
            problem = f"This system has glibc {machine.glibc}, but apex needs {build.glibc}."
            yield Finding("glibc-too-old", problem, self.remedies.install())
        # Beside a PyTorch for the CPU, no tensor ever reaches the GPU kernels.
        if not (env.apex and torch and (torch.cuda or torch.hip)):
            return
        if env.backend == "cpu":
            cards = machine.amd if torch.hip else gpus
            if (cards or (torch.cuda and machine.cuda)) and self.remedies.gpu_builds():
                here = f"This machine has {_named(cards)}" if cards else ASKED_FOR_CUDA
                yield self._other_build(
                    "cpu-build", f"{here}, but apex is built for the CPU alone."
                )
        elif build and build.backend == "rocm":
            if machine.amd and not runs_on(build._replace(glibc=None), machine):
                problem = _no_code(name, machine.amd, build.architectures)
                yield self._other_build("gpu-without-code", problem)
        elif build:
            if lack := self._driver_lacks(name, driver_needed(build, gpus)):
                yield self._other_build("driver-too-old", lack)
            if lacking := [gpu for gpu in gpus if not code_for(gpu, build.architectures)]:
                problem = _no_code(name, lacking, build.architectures)
                yield self._other_build("gpu-without-code", problem, self._hide_gpus(lacking))

    def _other_build(self, id: str, problem: str, last_resort: str | None = None) -> Finding:
        if command := self.remedies.gpu_build():
            return Finding(id, problem, command)
        if builds := self.remedies.gpu_builds():
            lack = f"The build for {builds[0].toolkit} would serve, but the channel lacks it."
            return Finding(id, f"{problem} {lack} `build-all` adds it.", None)
        return Finding(id, f"{problem} No build of apex serves every GPU here.", last_resort)

    def _torch_on_gpus(self) -> Iterator[Finding]:
        """Such a PyTorch still computes on the CPU, so replacing it is left to the user."""
        if not (self.torch and self.torch.cuda):
            return
        name, gpus = f"PyTorch {self.torch.version}", self.machine.driver.gpus
        verdict = "No build of apex changes that."
        if problem := self._driver_lacks(name, f"{self.torch.cuda.split('.')[0]}.0"):
            yield Finding("driver-too-old", f"{problem} {verdict}", None)
        if lacking := [gpu for gpu in gpus if not code_for(gpu, self.torch_code)]:
            problem = f"{_no_code(name, lacking, self.torch_code)} {verdict}"
            yield Finding("gpu-without-code", problem, self._hide_gpus(lacking))

    def _driver_lacks(self, name: str, needed: str | None) -> str | None:
        machine = self.machine
        if not is_older(machine.cuda, needed):
            return None
        driver = (
            "The NVIDIA driver" if machine.driver.gpus else "By CONDA_OVERRIDE_CUDA, the driver"
        )
        where = "in Windows, never inside WSL" if machine.is_wsl else "by an administrator"
        return (
            f"{driver} supports CUDA {machine.cuda}, but {name} needs CUDA {needed}. A newer "
            f"driver, installed {where}, would mend it."
        )

    def _hide_gpus(self, lacking: list[Gpu]) -> str | None:
        gpus = self.machine.driver.gpus
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else list(map(str, range(len(gpus))))
        kept = [name for name, gpu in zip(names, gpus) if gpu not in lacking]
        return export("CUDA_VISIBLE_DEVICES", [",".join(kept)]) if kept else None

    def _failures(self) -> Iterator[Finding]:
        remedies = self.remedies
        if failure := self.failure("apex"):
            problem = f"`import apex` fails: {_first_line(failure)}"
            yield Finding("apex-broken", problem, remedies.mend_apex())
        elif failure := self.failure("kernels"):
            problem = f"The kernel did not finish: {_first_line(failure)}"
            yield Finding("kernel-failed", problem, remedies.mend_apex())
        expects_gpu = self.env.backend == "cuda" and self.torch and self.torch.cuda
        for run in self.answers.get("kernels", []):
            on = f"The kernel on {run['device']}"
            if run["busy"]:
                problem = f"{on} cannot start, since the GPU is full or taken. Try again later."
                yield Finding("gpu-busy", f"{problem} nvidia-smi shows by whom.", None)
            elif run["failure"] or run["error"] > TOLERANCE:
                what = run["failure"] or f"its result is off by {run['error']:.2g}"
                problem = f"{on} fails: {_first_line(what)}"
                yield Finding("kernel-failed", problem, remedies.mend_apex())
            elif run["device"] == "cpu" and expects_gpu and self.machine.driver.gpus:
                problem = "The driver offers a GPU, but PyTorch cannot use it."
                yield Finding("torch-broken", f"{problem} `torch.cuda.init()` says why.", None)


def _written_twice(copy: Copy) -> str | None:
    if copy.record and (copy.from_pip or copy.has_strays):
        pips = f"pip {copy.from_pip[0].stem.split('-')[1]}, and " if copy.from_pip else "last "
        return (
            f"pip and conda have both put a PyTorch in {copy.path}: {pips}conda "
            f"{copy.record['version']}."
        )
    if len(copy.distributions) > 1:
        names = " and ".join(folder.stem for folder in copy.distributions)
        return f"{names} are both installed in {copy.entry}, so their files are mixed."
    return None


def _no_code(name: str, gpus: list[Gpu], code: list[str]) -> str:
    return f"{name} has no code for {_named(gpus)}, only for {', '.join(code)}."


def _named(gpus: list[Gpu]) -> str:
    return " and ".join(f"the {gpu.name} ({gpu.architecture})" for gpu in dict.fromkeys(gpus))


def _first_line(text: str) -> str:
    return text.partition("\n")[0].removeprefix("ImportError: ")
