"""Divides a plan among machines, so that no package is built twice.

Two builds of one package differ in their bytes, and a pass counts only for the bytes that were
tested. So a package that several variants share is built once and handed on.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from apex_channel.channel.variant import Variant
from apex_channel.plan.planner import VariantPlan
from apex_channel.plan.recipes import Build
from apex_channel.util.errors import InputError, UnavailableError, did_you_mean

MAX_GITHUB_JOBS = 256  # In one matrix.
T = TypeVar("T")


@dataclass(frozen=True)
class Shard:
    number: int  # From 1.
    count: int

    def take(self, items: Sequence[T]) -> list[T]:
        """Deals them out in turn, since neighbours are alike in cost."""
        return list(items[self.number - 1 :: self.count])

    def plans(self, plans: list[VariantPlan]) -> list[VariantPlan]:
        """Unavailable variants are dealt too: shards that see different channels still agree."""
        ids = self.take([plan.id for plan in plans if not plan.is_toolkit_only])
        return [one for one in plans if (one.variant.id if one.is_toolkit_only else one.id) in ids]


@dataclass(frozen=True)
class SharedJob:
    """Shared builds that are built against each other, and against no others."""

    builds: list[Build]  # Dependencies first.
    users: list[VariantPlan]

    @property
    def id(self) -> str:
        return self.builds[0].id

    @property
    def artifact(self) -> str:
        return f"shared-{self.builds[0].name}-{self.builds[0].digest}"

    @property
    def variant(self) -> Variant:
        """The first that uses it, on whose platform it runs."""
        return self.users[0].variant

    def plans(self) -> list[VariantPlan]:
        """One that only builds, then those of toolkits that no variant's job would audit."""
        downloads = {name: one for plan in self.users for name, one in plan.build_downloads.items()}
        building = VariantPlan(self.variant, self.builds, None, {}, downloads, is_toolkit_only=True)
        return [building, *(plan for plan in self.users if plan.is_toolkit_only)]


def shared_jobs(plans: list[VariantPlan]) -> list[SharedJob]:
    """The builds that several variants use, and the compiled ones that need no other build."""
    plans = [plan for plan in plans if plan.available]
    # By what they need only to run, a library that every toolkit pins would join all in one job.
    builds = {build.id: build.alone() for plan in plans for build in plan.builds}
    uses = Counter(build.id for plan in plans for build in plan.builds)
    links = [
        [*build.needs, *(one for one in builds.values() if one.digest == build.digest)]
        for build in builds.values()
        if uses[build.id] > 1 or (build.subdir != "noarch" and not build.needs)
    ]
    groups: list[set[str]] = []
    for linked in [*links, *(plan.builds for plan in plans if plan.is_toolkit_only)]:
        ids = {build.id for build in linked}
        joined = ids.union(*(group for group in groups if group & ids))
        groups = [*(group for group in groups if not group & ids), joined]
    jobs = [
        SharedJob(
            [build for build in builds.values() if build.id in group],
            [plan for plan in plans if any(build.id in group for build in plan.builds)],
        )
        for group in groups
    ]
    return sorted(jobs, key=lambda job: job.id)


def find_job(jobs: list[SharedJob], build_id: str) -> SharedJob:
    by_build = {build.id: job for job in jobs for build in job.builds}
    if build_id not in by_build:
        raise InputError(
            f'no shared build is named "{build_id}".{did_you_mean(build_id, by_build)} Take the '
            "name from `plan --github-matrix`, run on the same sources with the same --builder."
        )
    return by_build[build_id]


def github_matrices(plans: list[VariantPlan]) -> dict[str, object]:
    """The values of `strategy.matrix` for the stages of a workflow."""
    jobs = shared_jobs(plans)
    variants = [
        {
            "id": plan.id,
            "artifacts": _pattern([job for job in jobs if plan in job.users]),
            "platform": plan.variant.platform,
        }
        for plan in plans
        if plan.available and not plan.is_toolkit_only
    ]
    if not variants:
        raise UnavailableError("none of the chosen variants is available. `plan` says why.")
    if (most := max(len(jobs), len(variants))) > MAX_GITHUB_JOBS:
        raise InputError(
            f"a matrix would have {most} jobs, and GitHub allows {MAX_GITHUB_JOBS}. "
            "Choose fewer variants with --only."
        )
    shared = [{"id": j.id, "artifact": j.artifact, "platform": j.variant.platform} for j in jobs]
    platforms = [{"platform": name} for name in dict.fromkeys(one["platform"] for one in variants)]
    matrices = {"shared": shared, "variants": variants, "platforms": platforms}
    return {name: {"include": cells} for name, cells in matrices.items()}


def _pattern(jobs: list[SharedJob]) -> str:
    """A glob for their artifacts. Braces around one name would be taken literally."""
    names = ",".join(job.artifact for job in jobs)
    return f"{{{names}}}" if len(jobs) > 1 else names or "none"
