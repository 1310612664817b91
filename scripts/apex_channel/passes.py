"""Remembers which packages passed their audit and tests, so that none is checked twice."""

import os
from collections import Counter
from pathlib import Path

from apex_channel.environments import Machine
from apex_channel.files import sha256
from apex_channel.junit import Tally
from apex_channel.memo import Memo
from apex_channel.outcome import Check
from apex_channel.plan import VariantPlan
from apex_channel.recipes import Build
from apex_channel.store import Store
from apex_channel.variants import Variant


def gpus_for(variant: Variant, machine: Machine) -> list[str]:
    """The signs of a GPU that this variant could use. Empty if there is none."""
    if variant.rocm:
        return [str(device) for device in Path("/dev").glob("kfd")]
    drivers = [str(package) for package in machine if package.name.normalized == "__cuda"]
    if not variant.cuda or not drivers:
        return []
    devices = sorted(map(str, Path("/dev").glob("nvidia[0-9]*")))
    return [*drivers, *devices, os.environ.get("CUDA_VISIBLE_DEVICES", "all")]


class Passes:
    def __init__(self, folder: Path, store: Store, machine: Machine) -> None:
        self._records = Memo(folder)
        self._hashes = Memo()
        self._store = store
        self._machine = machine

    def hash(self, build: Build) -> str:
        return self._hashes.recall(build.id, lambda: sha256(self._store.path(build)))

    def find(self, plan: VariantPlan, python: str | None) -> Check | None:
        record = self._records.get(self._key(plan, python))
        if record is None:
            return None
        tests = Tally(Counter(record["tests"]), Counter(record["gpu_tests"]))
        gpus = gpus_for(plan.variant, self._machine)
        if tests.gpu["skipped"] and not tests.gpu["passed"] and gpus and gpus != record["gpus"]:
            return None
        return Check(python, tests=tests, hashes=record["packages"], is_reused=True)

    def add(self, plan: VariantPlan, check: Check) -> None:
        record = {
            "tests": check.tests.all,
            "gpu_tests": check.tests.gpu,
            "packages": check.hashes,
            "gpus": gpus_for(plan.variant, self._machine),
        }
        self._records.put(self._key(plan, check.python), record)

    def _key(self, plan: VariantPlan, python: str | None) -> object:
        builds = [
            [self.hash(build), build.promises, [[t.script, t.requirements] for t in build.tests]]
            for build in plan.builds
        ]
        return [plan.id, python, builds]
