"""Finds the builds that go into each toolkit's wheel, and the PyTorch releases that test it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from packaging.version import Version

from apex_channel.channel.packages import Hashes
from apex_channel.channel.variant import Variant
from apex_channel.net.pip import Pip, Torch
from apex_channel.net.solver import Machine, cuda_driver
from apex_channel.plan.planner import AUTO, Planner, VariantPlan, select
from apex_channel.plan.recipes import Build
from apex_channel.util.errors import InputError
from apex_channel.util.files import display

OLDEST_MINOR = "2.1"
ALL = "all"
PARTS = KERNELS, HOST, MODULES = ("libapex",), ("libapex-cpu",), ("apex", "apex-rocm")


@dataclass(frozen=True)
class WheelPlan(VariantPlan):
    """A toolkit's wheel, which holds the files of conda packages. Any of its variants will do."""

    torches: list[Torch] = field(default_factory=list)  # `wheels` tests it beside each.
    tested: Hashes | None = None  # In `build-all`, the bytes that it must be made of.

    @staticmethod
    def of(variant: Variant, builds: Sequence[Build]) -> "WheelPlan | None":
        """None if a variant's builds are not those of apex."""
        parts = [one for names in PARTS for one in builds if one.name in names]
        plan = WheelPlan(variant, list({b.id: b for p in parts for b in [*p.needs, p]}.values()))
        needed = PARTS if variant.cuda or variant.rocm else (HOST, MODULES)
        return plan if all(map(plan.part, needed)) else None

    @property
    def id(self) -> str:
        return self.variant.toolkit_id

    @property
    def parts(self) -> list[Build]:
        """The packages whose files it holds. The last has the modules."""
        return [part for names in PARTS if (part := self.part(names))]

    def part(self, names: Sequence[str]) -> Build | None:
        return next((build for build in self.builds if build.name in names), None)


def select_toolkits(
    variants: list[Variant], patterns: Sequence[str], machine: Machine
) -> list[Variant]:
    """One variant of each toolkit that a glob matches, by its name or by a variant's id."""
    usable = [v for v in variants if v.is_native and not v.rocm and runs_on(v, machine)]
    best = max(usable, key=lambda variant: variant.rank).id if usable else AUTO
    chosen = select(variants, [best if one == AUTO else one for one in patterns], words=())
    toolkits = {variant.toolkit_id for variant in chosen}
    return list({v.toolkit_id: v for v in variants if v.toolkit_id in toolkits}.values())


def runs_on(variant: Variant, machine: Machine) -> bool:
    """Static cudart runs on any driver of its major version."""
    return Version(variant.cuda or "0").major <= Version(cuda_driver(machine) or "0").major


def is_served(minor: str) -> bool:
    return Version(minor) >= Version(OLDEST_MINOR)


@dataclass
class WheelPlanner:
    planner: Planner
    pip: Pip
    pythons: Sequence[str]  # The minors that may test, the preferred one first.
    tested: Sequence[str]  # PyTorch minors, or ALL. Empty for the oldest and the newest.
    rocm_index: str | None

    def plan(self, patterns: Sequence[str]) -> list[WheelPlan]:
        toolkits = select_toolkits(self.planner.variants, patterns, self.planner.upstream.machine)
        return self.planner.map(self._wheel, toolkits)

    def _wheel(self, variant: Variant) -> WheelPlan:
        plan = WheelPlan.of(variant, self.planner.builds(variant))
        if plan is None:
            raise InputError(
                f"{display(self.planner.renderer.project.recipes)} does not build what the "
                f"{variant.toolkit} wheel is made of: {' or '.join(MODULES)}, {HOST[0]}, and for a "
                f"GPU {KERNELS[0]}. Check --project."
            )
        if not variant.is_native:
            remedy = f"Run this on {variant.platform}, or use build-all, which emulates a part."
            return replace(plan, obstacle=f"the whole suite would take hours under qemu. {remedy}")
        if not (plan := self.planner.with_build_downloads(plan)).available:
            return plan
        offered = self._offered(variant)
        usable = sorted(filter(is_served, offered), key=Version)
        wanted = {*usable[:1], *usable[-1:]}
        if self.tested:
            wanted = {*self.tested, *(usable if ALL in self.tested else [])} - {ALL}
        if not wanted or not wanted.issubset(usable):
            return replace(plan, obstacle=self._untestable(variant, wanted.difference(usable)))
        return replace(plan, torches=[offered[minor] for minor in usable if minor in wanted])

    def _offered(self, variant: Variant) -> dict[str, Torch]:
        """The best build of each minor that the wheel can run beside: one for a GPU if any is."""
        index = self.rocm_index and variant.rocm and f"{self.rocm_index}/{variant.rocm_flavour}"
        torches = self.pip.torches(self.pythons, index, set(self.tested) - {ALL})
        kinds = ("cpu", variant.rocm_flavour.partition(".")[0] if variant.rocm else "cu")
        torches = [torch for torch in torches if (torch.version.local or "cu").startswith(kinds)]
        return {torch.minor: torch for torch in sorted(torches, key=self._merit)}

    def _merit(self, torch: Torch) -> tuple[bool, int, Version]:
        is_for_cpu = (torch.version.local or "").startswith("cpu")
        return not is_for_cpu, -self.pythons.index(torch.python), torch.version

    def _untestable(self, variant: Variant, minors: set[str]) -> str:
        name = " ".join(["PyTorch", *sorted(minors, key=Version)[:1]])
        if variant.rocm:
            name, remedy = f"ROCm or CPU build of {name}", "Give --torch-index."
        else:
            remedy = "Give another --python, or check pip's index."
        pythons = " or ".join(self.pythons)
        return f"pip has no {name} for Python {pythons} to test it with. {remedy}"
