"""Remembers which packages passed their audit and tests, so that none is checked twice."""

import os
from collections import Counter
from functools import cache
from pathlib import Path

from apex_channel import PACKAGE
from apex_channel.build.store import Store
from apex_channel.channel.catalog import Entry, make_entry, make_trial, timestamp
from apex_channel.channel.variant import Variant
from apex_channel.net.solver import Machine
from apex_channel.plan.planner import VariantPlan
from apex_channel.plan.recipes import Build
from apex_channel.testing.machine import Host
from apex_channel.testing.outcome import Check, Outcome
from apex_channel.util.files import sha256
from apex_channel.util.junit import Tally
from apex_channel.util.memo import Memo, fingerprint


@cache
def audit_digest() -> str:
    """Changes with the audit's code, so that what an earlier audit passed is checked again."""
    files = [*PACKAGE.glob("build/audit/*.py"), PACKAGE / "plan/promises.py"]
    return fingerprint({str(file.relative_to(PACKAGE)): sha256(file) for file in files})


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
        names = Host.detect().gpus_for(plan.variant) if check.tests.gpu["passed"] else []
        record = {
            "tests": check.tests.all,
            "gpu_tests": check.tests.gpu,
            "packages": check.hashes,
            "gpus": gpus_for(plan.variant, self._machine),
            "gpu": ", ".join(dict.fromkeys(names)) or None,
            "date": timestamp(),
        }
        self._records.put(self._key(plan, check.python), record)

    def entry(self, outcome: Outcome) -> Entry:
        """Of a variant that passed. A package that only served a build is no part of it."""
        plan, trials = outcome.plan, []
        for check in outcome.checks:
            record = self._records.get(self._key(plan, check.python))
            gpu, date = record.get("gpu"), record.get("date")  # The first records have neither.
            trials.append(make_trial("build-all", check.python, gpu, date, check.tests, True))
        files = [build.file for build in plan.builds if build.file in outcome.hashes]
        return make_entry(plan.id, {file: outcome.hashes[file] for file in files}, trials)

    def _key(self, plan: VariantPlan, python: str | None) -> object:
        builds = [
            [self.hash(build), build.promises, [[t.script, t.requirements] for t in build.tests]]
            for build in plan.builds
        ]
        return [plan.id, python, builds, audit_digest()]
