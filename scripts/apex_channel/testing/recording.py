"""Adds the trials to the channel's own records, which its index.html shows."""

from apex_channel.channel.results import Verification, add_results
from apex_channel.channel.targets import Target
from apex_channel.testing.releases import Release
from apex_channel.testing.trial import Trial


def record(target: Target, releases: list[Release], trials: list[Trial]) -> None:
    """A Python that does not solve, or a machine that lacks a GPU, says nothing of a package."""
    packages = {release.variant.id: release.packages for release in releases}
    results = [
        Verification(
            trial.variant.id,
            f"{package.subdir}/{package.file_name}",
            trial.python,
            trial.gpu,
            trial.tests,
            passed=not trial.failure,
        )
        for trial in trials
        if not trial.obstacle and not trial.lacked_gpu
        for package in packages[trial.variant.id]
    ]
    add_results(target, results)
