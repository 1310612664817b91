"""Makes an environment of another platform run here, under qemu. It needs no root."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from apex_channel.build.audit.elf import is_elf
from apex_channel.build.scheduler import Run
from apex_channel.channel.variant import Variant
from apex_channel.net.pip import Pip
from apex_channel.plan.planner import VariantPlan, emulator_specs
from apex_channel.testing.installers import CondaInstall, Installer, PipInstall, provide
from apex_channel.util.files import locked
from apex_channel.util.platforms import ARM, FOREIGN_GLIBC, MACHINES

# qemu's default for Arm has pointer authentication and SVE, which are slow to emulate.
CPUS = {ARM: "neoverse-n1"}
# pip would choose torch's requirements by this machine's processor, so they are named here.
TORCH_NEEDS = ("filelock", "fsspec", "jinja2", "networkx", "numpy", "sympy", "typing-extensions")


def emulation(run: Run, plan: VariantPlan) -> list[Installer]:
    """What follows the conda packages into a plan's environment."""
    qemu: list[Installer] = [] if plan.variant.is_native else [Qemu(run, plan.variant.platform)]
    return [*qemu, ForeignTorch(run, plan.variant)] if plan.unbuilt else qemu


@dataclass(frozen=True)
class Qemu:
    """Puts a script that emulates it in the place of each program in bin/."""

    run: Run
    platform: str

    def install(self, prefix: Path, log: Path) -> None:
        solver, machine, own = self.run.solver, MACHINES[self.platform], prefix.parent / "qemu"
        records = solver.solve(emulator_specs(self.platform), solver.machine)
        CondaInstall(solver, records).install(own, log)
        qemu = [f"{own}/bin/qemu-execve-{machine}", "-cpu", CPUS.get(self.platform, "max")]
        qemu += ["-L", f"{own}/{machine}-conda-linux-gnu/sysroot"]
        # The sysroot has no C++ runtime, and a wheel expects the system's.
        qemu += ["-E", f"LD_LIBRARY_PATH={prefix}/lib"]
        for path in filter(is_elf, sorted(prefix.glob("bin/*"))):
            program = shlex.quote(str(path.rename(path.with_name(f".{path.name}"))))
            path.write_text(f'#!/bin/sh\nexec {shlex.join(qemu)} -0 "$0" {program} "$@"\n')
            path.chmod(0o755)
        (scripts := prefix / "etc/conda/activate.d").mkdir(parents=True, exist_ok=True)
        (scripts / "emulated.sh").write_text("export EMULATED=1\n")


@dataclass(frozen=True)
class ForeignTorch:
    """PyPI's, kept between runs. Compiled to bytecode here, it imports in under half the time."""

    run: Run
    variant: Variant

    def install(self, prefix: Path, log: Path) -> None:
        site = next(prefix.glob("lib/python*/site-packages")).resolve()
        python, machine = site.parent.name.removeprefix("python"), MACHINES[self.variant.platform]
        folder = self.run.output.torch_cache / f"{machine}-{self.variant.pytorch}-py{python}"
        tags = f"manylinux_{FOREIGN_GLIBC.replace('.', '_')}", "manylinux2014"
        options = [f"--platform={tag}_{machine}" for tag in tags]
        options += [f"--python-version={python}", "--compile"]
        lists = ["--no-deps", f"torch=={self.variant.pytorch}.*"], TORCH_NEEDS
        pip = Pip(self.run.solver.network)
        with locked(folder.parent, is_quiet=True):
            provide(folder, [PipInstall(pip, [*options, *specs]) for specs in lists], log)
        (site / "torch.pth").write_text(f"import sys; sys.path.append({str(folder)!a})\n")
