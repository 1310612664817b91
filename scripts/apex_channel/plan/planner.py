"""Chooses variants, and finds out what each needs and whether the channels can provide it."""

import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TypeVar

from packaging.version import Version

from apex_channel.channel.only import matching
from apex_channel.channel.packages import NOARCH, spec_name
from apex_channel.channel.variant import PLATFORM, Variant
from apex_channel.net.solver import with_cuda_driver
from apex_channel.net.tools import RATTLER_BUILD
from apex_channel.plan.pythons import PYTHONS, spread
from apex_channel.plan.recipes import Build, RecipeTest, builds_of, digest_variable, installed
from apex_channel.plan.renders import Renderer
from apex_channel.plan.upstream import PYTORCH, Downloads, Solution, Upstream
from apex_channel.util.errors import InputError, UnavailableError
from apex_channel.util.files import display
from apex_channel.util.platforms import FOREIGN_GLIBC, MACHINES, NATIVE
from apex_channel.util.processes import first_done

AUTO = "auto"
# The last PyTorch whose wheel for Arm on PyPI does without gigabytes of CUDA libraries.
PYPI_MINOR = "2.10"
T = TypeVar("T")
Plan = TypeVar("Plan", bound="VariantPlan")


@dataclass(frozen=True)
class VariantPlan:
    """What a run builds and tests for one variant."""

    variant: Variant
    builds: list[Build]
    obstacle: str | None = None  # The solver's reason, where the variant is unavailable.
    # The environments that it is checked in, by Python minor; None for one with no Python.
    environments: dict[str | None, Downloads] = field(default_factory=dict)
    build_downloads: dict[str, Downloads] = field(default_factory=dict)  # By build id.
    # Whether this stands for a toolkit with no available pair. `builds` then has only those
    # that do not depend on PyTorch, which are audited, but neither tested nor published.
    is_toolkit_only: bool = False
    # A cross-built toolkit with no available pair is published all the same. These would pin
    # PyTorch, so they are left out, and their tests run beside PyPI's.
    unbuilt: list[Build] = field(default_factory=list)

    @property
    def id(self) -> str:
        return self.variant.toolkit_id if self.is_toolkit_only or self.unbuilt else self.variant.id

    @property
    def available(self) -> bool:
        return self.obstacle is None

    @property
    def pythons(self) -> list[str]:
        return [python for python in self.environments if python]

    @property
    def tests(self) -> list[tuple[str, RecipeTest]]:
        """Each after its package's name."""
        builds = [] if self.is_toolkit_only else [*self.builds, *self.unbuilt]
        return [(build.name, test) for build in builds for test in build.tests]

    @property
    def test_requirements(self) -> list[str]:
        specs = [spec for _, test in self.tests for spec in test.requirements]
        return [*specs, "libstdcxx"] if self.unbuilt else specs  # A wheel expects the system's.


def select(
    variants: list[Variant], patterns: Sequence[str], words: Sequence[str] = (AUTO,)
) -> list[Variant]:
    """The variants that a glob matches, or else this platform's. `words` are the caller's."""
    if not patterns and not any(variant.platform == NATIVE for variant in variants):
        raise InputError(
            f"no variant file is for this machine. Add one with: {PLATFORM}: [{NATIVE}]"
        )
    chosen = matching((variant.id for variant in variants), patterns, NATIVE, words)
    return [variant for variant in variants if variant.id in chosen]


def emulator_specs(platform: str) -> list[str]:
    return [f"qemu-execve-{MACHINES[platform]}", f"sysroot_{platform} {FOREIGN_GLIBC}.*"]


@dataclass
class Planner:
    variants: list[Variant]
    renderer: Renderer
    upstream: Upstream
    jobs: int
    has_runners: bool = False  # Whether each platform has machines to build on, as on GitHub.
    _builds: dict[str, Build] = field(default_factory=dict)
    _plans: dict[str, VariantPlan] = field(default_factory=dict)

    def plan(
        self, patterns: Sequence[str], all_pythons: bool, everywhere: bool = False
    ) -> list[VariantPlan]:
        """The variants that the patterns choose, then the toolkits that have no available pair.

        With `everywhere` or with runners, no pattern means those of every platform.
        """
        is_whole = (everywhere or self.has_runners) and not patterns
        chosen = self.variants if is_whole else select(self.variants, patterns)
        chosen = [*chosen, self._best_for_this_machine()] if AUTO in patterns else chosen
        plans: list[VariantPlan] = []
        for platform in MACHINES:
            own = self.map(self._pair, [one for one in self._of(platform) if one in chosen])
            plans += self.map(self._with_all_pythons, own) if all_pythons else self._spread(own)
        toolkits = {plan.variant.toolkit_id: plan for plan in plans}
        return [*plans, *filter(None, map(self._toolkit_alone, toolkits.values()))]

    def uncovered(self, plans: list[VariantPlan]) -> list[str]:
        """The ids that PyTorch builds on the channel would have, from the oldest minor in use."""
        specs = (spec for plan in plans if plan.variant.is_native for spec in _test_specs(plan))
        if PYTORCH not in map(spec_name, specs):
            return []
        covered = {(variant.pytorch, variant.toolkit) for variant in self._of(NATIVE)}
        oldest = min(Version(minor) for minor, _ in covered)
        pairs = self.upstream.pytorch_builds(NATIVE).keys() - covered
        return [
            Variant({"toolkit": flavour, "pytorch": minor, PLATFORM: NATIVE}).id
            for minor, flavour in sorted(pairs, key=lambda pair: (pair[1], Version(pair[0])))
            if Version(minor) >= oldest
        ]

    def builds(self, variant: Variant) -> list[Build]:
        return [self._checked(build) for build in builds_of(variant, self.renderer)]

    def with_build_downloads(self, plan: Plan) -> Plan:
        """Solves what upstream must provide for each build."""
        downloads: dict[str, Downloads] = {build.id: {} for build in plan.builds}
        for build, kind in itertools.product(plan.builds, ("build", "host")):
            specs = _foreign(build.requirements[kind], plan)
            is_here = self._is_cross(plan) and (kind == "build" or build.subdir == NOARCH)
            solution = self._ask(specs, build.variant, NATIVE if is_here else plan.variant.platform)
            if solution.obstacle:
                return replace(plan, obstacle=solution.obstacle)
            downloads[build.id] |= solution.downloads
        return replace(plan, build_downloads=downloads)

    def _of(self, platform: str) -> list[Variant]:
        return [variant for variant in self.variants if variant.platform == platform]

    def _is_cross(self, plan: VariantPlan) -> bool:
        return not (plan.variant.is_native or self.has_runners)

    def _pair(self, variant: Variant) -> VariantPlan:
        if variant.id not in self._plans:
            builds = self.builds(variant)
            self._plans[variant.id] = self._solved(VariantPlan(variant, builds))
        return self._plans[variant.id]

    def _solved(self, plan: VariantPlan) -> VariantPlan:
        """Solves what upstream must provide for each environment of building and testing."""
        tested = self._solve(plan)
        obstacle = tested.obstacle
        if self._is_cross(plan):  # Without the tools, not even PyPI's PyTorch would help.
            qemu = self._ask(emulator_specs(plan.variant.platform), plan.variant, NATIVE)
            obstacle = self.with_build_downloads(plan).obstacle or qemu.obstacle or obstacle
        if obstacle:
            return replace(plan, obstacle=obstacle)
        plan = self.with_build_downloads(plan)
        environments = {tested.python: tested.downloads} if plan.available else {}
        return replace(plan, environments=environments)

    def _toolkit_alone(self, plan: VariantPlan) -> VariantPlan | None:
        variant, siblings = plan.variant, self._of(plan.variant.platform)
        pairs = (self._pair(other) for other in siblings if other.toolkit == variant.toolkit)
        if plan.available or any(pair.available for pair in pairs):
            return None
        # Its own builds are the same beside another minor, and no other toolkit has them.
        minor = Version(variant.pytorch)
        later = variant.beside(f"{minor.major}.{minor.minor + 1}")
        try:
            same = {build.digest for build in builds_of(later, self.renderer)}
        except InputError:  # The recipes have nothing for that minor.
            return None
        builds = [b for b in plan.builds if {one.digest for one in [b, *b.needs]} <= same]
        if self._is_cross(plan) and (emulated := self._beside_pypis_torch(plan, builds)):
            return emulated if emulated.available else None
        others = {one.toolkit: one for one in siblings if one.toolkit != variant.toolkit}
        common = {build.digest for other in others.values() for build in self.builds(other)}
        builds = [build for build in builds if build.digest not in common]
        # A noarch package has nothing to audit, so it stays only if a compiled one needs it.
        kept = {one.id for b in builds if b.subdir != NOARCH for one in [b, *b.needs]}
        builds = [build for build in plan.builds if build.id in kept]
        alone = self._solved(VariantPlan(variant, builds, is_toolkit_only=True))
        return alone if builds and alone.available else None

    def _beside_pypis_torch(self, plan: VariantPlan, builds: list[Build]) -> VariantPlan | None:
        """None unless a package of the variant only puts PyTorch beside some of `builds`."""
        unbuilt = [
            one
            for one in plan.builds
            if one not in builds and one.needs and all(need in builds for need in one.needs)
            if one.subdir == NOARCH and not one.requirements["host"]
        ]
        if not unbuilt:
            return None
        plan = self._solved(VariantPlan(plan.variant.beside(PYPI_MINOR), builds, unbuilt=unbuilt))
        # The driver can compile PyTorch's modules only for its own Python.
        return self._with_pythons(plan, ["{}.{}".format(*sys.version_info)])

    def _with_all_pythons(self, plan: VariantPlan) -> VariantPlan:
        return self._with_pythons(plan, PYTHONS) if plan.pythons else plan

    def _with_pythons(self, plan: VariantPlan, pythons: Iterable[str]) -> VariantPlan:
        """Those of `pythons` that solve. If none does, the solver's own choice stays."""
        solutions = {python: self._solve(plan, python) for python in pythons}
        solved: dict[str | None, Downloads] = {
            python: one.downloads for python, one in solutions.items() if not one.obstacle
        }
        return replace(plan, environments=solved or plan.environments)

    def _spread(self, plans: list[VariantPlan]) -> list[VariantPlan]:
        """Spreads over all variants, going by the index, so that --only changes no choice."""
        with_python = [plan for plan in plans if plan.pythons]
        if not with_python:
            return plans
        listing = self.upstream.pytorch_builds(platform := plans[0].variant.platform)
        candidates = {
            v.id: set(listing.get((v.pytorch, "cpu" if v.rocm else v.toolkit), ()))
            for v in self._of(platform)
        }
        for plan in plans:
            candidates[plan.id] = (candidates[plan.id] or set(PYTHONS)) if plan.pythons else set()
        while True:
            chosen = spread(candidates)
            tried = [plan for plan in with_python if plan.id in chosen]
            solutions = self.map(lambda plan, by=chosen: self._solve(plan, by[plan.id]), tried)
            failed = [plan for plan, one in zip(tried, solutions, strict=True) if one.obstacle]
            if not failed:
                break
            for plan in failed:
                candidates[plan.id].remove(chosen[plan.id])
        return [self._with_pythons(p, [chosen[p.id]] if p.id in chosen else []) for p in plans]

    def _best_for_this_machine(self) -> Variant:
        """Of those that the driver allows, the one that a solver prefers by its build number.

        Among equals it is the newest CUDA, and then the newest PyTorch.
        """
        reasons = ["no variant fits this machine. Name one with --only."]
        # No virtual package tells whether a machine has an AMD GPU.
        candidates = [variant for variant in self._of(NATIVE) if not variant.rocm]
        ranks = {v.id: (max(build.number for build in self.builds(v)), v.rank) for v in candidates}
        for variant in sorted(candidates, key=lambda variant: ranks[variant.id], reverse=True):
            plan, machine = self._pair(variant), self.upstream.machine
            obstacle = plan.obstacle or self.upstream.solve(_run_specs(plan), machine).obstacle
            if obstacle is None:
                return variant
            reasons.append(f"{variant.id}: {obstacle}")
        raise UnavailableError("\n".join(reasons))

    def _checked(self, build: Build) -> Build:
        builder = self.renderer.builder
        if builder != RATTLER_BUILD and not (form := build.recipe / "meta.yaml").is_file():
            raise InputError(
                f"{display(form)} is missing, and {builder} builds no other form of recipe. "
                "Write it, or choose another --builder."
            )
        if self._builds.setdefault(build.id, build).digest != build.digest:
            raise InputError(
                f"{display(build.recipe / 'recipe.yaml')}: two different builds would both be "
                f'named {build.id}. Put ${{{{ env.get("{digest_variable(build.name)}") }}}} in '
                "the build string."
            )
        return build

    def _solve(self, plan: VariantPlan, python: str | None = None) -> Solution:
        pin = [f"python {python}.*"] if python else []
        return self._ask(_test_specs(plan) + pin, plan.variant, plan.variant.platform)

    def _ask(self, specs: list[str], variant: Variant, platform: str) -> Solution:
        machine = with_cuda_driver(self.upstream.machine, variant.cuda)
        return self.upstream.solve(specs, machine, platform)

    def map(self, function: Callable[..., T], items: Iterable[object]) -> list[T]:
        pool = ThreadPoolExecutor(self.jobs)
        try:
            futures = [pool.submit(function, item) for item in items]
            return [first_done([future]).pop().result() for future in futures]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _test_specs(plan: VariantPlan) -> list[str]:
    return _run_specs(plan) + _foreign(plan.test_requirements, plan)


def _run_specs(plan: VariantPlan) -> list[str]:
    specs = [spec for build in installed(plan.builds) for spec in build.requirements["run"]]
    return _foreign(specs, plan)


def _foreign(specs: list[str], plan: VariantPlan) -> list[str]:
    own = {build.name for build in plan.builds}
    return [spec for spec in specs if spec_name(spec) not in own]
