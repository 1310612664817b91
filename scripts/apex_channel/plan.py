"""Chooses variants, and finds out what each needs and whether the channels can provide it."""

import fnmatch
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from apex_channel.builder import Builder
from apex_channel.environments import Machine, Solver, Unsolvable, with_cuda_driver
from apex_channel.errors import InputError, UnavailableError, did_you_mean
from apex_channel.files import display
from apex_channel.layout import Project
from apex_channel.recipes import Build, builds_of, digest_variable, spec_name
from apex_channel.variants import Variant

AUTO = "auto"


@dataclass(frozen=True)
class VariantPlan:
    variant: Variant
    builds: list[Build]
    obstacle: str | None  # The solver's reason, where the variant is unavailable.

    @property
    def available(self) -> bool:
        return self.obstacle is None


def select(variants: list[Variant], patterns: Sequence[str]) -> list[Variant]:
    """The variants that a glob matches; all of them if there is no pattern."""
    ids = [variant.id for variant in variants]
    chosen = set() if patterns else set(ids)
    for pattern in patterns:
        if pattern == AUTO:
            continue
        matches = fnmatch.filter(ids, pattern)
        if not matches:
            wider = [glob for glob in (f"{pattern}*", f"*{pattern}*") if fnmatch.filter(ids, glob)]
            hint = f' Did you mean "{wider[0]}"?' if wider else did_you_mean(pattern, [*ids, AUTO])
            raise InputError(
                f'--only "{pattern}" matches no variant.{hint} The variants are: {", ".join(ids)}'
            )
        chosen.update(matches)
    return [variant for variant in variants if variant.id in chosen]


class Planner:
    def __init__(self, project: Project, builder: Builder, solver: Solver) -> None:
        self._project = project
        self._builder = builder
        self._solver = solver
        self._builds: dict[str, Build] = {}
        self._obstacles: dict[tuple[str, ...], str | None] = {}

    def plan(self, variant: Variant) -> VariantPlan:
        builds = [self._shared(b) for b in builds_of(variant, self._project, self._builder)]
        machine = with_cuda_driver(self._solver.machine, variant.cuda)
        obstacles = (self._obstacle(specs, machine) for specs in _environments(builds))
        return VariantPlan(variant, builds, next(filter(None, obstacles), None))

    def best_for_this_machine(self, variants: list[Variant]) -> Variant:
        """The newest CUDA that the driver allows, and then the newest PyTorch."""
        reasons = []
        for variant in sorted(variants, key=lambda variant: variant.rank, reverse=True):
            plan = self.plan(variant)
            obstacle = plan.obstacle or self._obstacle(
                _run_specs(plan.builds), self._solver.machine
            )
            if obstacle is None:
                return variant
            reasons.append(f"{variant.id}: {obstacle}")
        raise UnavailableError(
            "\n".join(["no variant fits this machine. Name one with --only.", *reasons])
        )

    def _shared(self, build: Build) -> Build:
        if self._builds.setdefault(build.id, build).digest != build.digest:
            raise InputError(
                f"{display(build.recipe / 'recipe.yaml')}: two different builds would both be "
                f'named {build.id}. Put ${{{{ env.get("{digest_variable(build.name)}") }}}} in '
                "the build string."
            )
        return build

    def _obstacle(self, specs: list[str], machine: Machine) -> str | None:
        key = (*specs, "on", *map(str, machine))
        if specs and key not in self._obstacles:
            try:
                self._solver.solve(specs, machine)
                self._obstacles[key] = None
            except Unsolvable as error:
                self._obstacles[key] = str(error)
        return self._obstacles.get(key)


def _environments(builds: list[Build]) -> Iterator[list[str]]:
    """What upstream must provide for each environment that building and testing create."""
    for_tests = [spec for build in builds for test in build.tests for spec in test.requirements]
    yield _run_specs(builds) + _upstream(for_tests, builds)
    for build in builds:
        yield _upstream(build.requirements["build"], builds)
        yield _upstream(build.requirements["host"], builds)


def _run_specs(builds: list[Build]) -> list[str]:
    return _upstream([spec for build in builds for spec in build.requirements["run"]], builds)


def _upstream(specs: list[str], builds: list[Build]) -> list[str]:
    own = {build.name for build in builds}
    return [spec for spec in specs if spec_name(spec) not in own]
