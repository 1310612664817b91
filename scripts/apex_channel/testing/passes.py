"""Remembers which artifacts passed their audit and tests, so that none is checked twice."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from apex_channel.build.store import Artifact, Store, audit_digest
from apex_channel.channel.catalog import EMULATED, Entry, make_entry, make_trial, timestamp
from apex_channel.testing.machine import Host
from apex_channel.testing.outcome import Check, Outcome
from apex_channel.util.junit import Tally
from apex_channel.util.memo import Memo


class Passes:
    """`gpus` are those that a test could use. A pass without GPU tests does not speak for more."""

    def __init__(self, folder: Path, store: Store) -> None:
        self._records, self._store = Memo(folder), store

    def find(self, outcome: Outcome, wanted: Check, gpus: Sequence[str]) -> Check | None:
        """An earlier pass with the Python and the other facts that `wanted` has."""
        if outcome.wheel:
            records = [one for one in self.of_wheel(outcome.wheel) if _is_about(one, wanted)]
        else:
            records = list(filter(None, [self._records.get(self._key(outcome, wanted))]))
        for record in records:
            tests = Tally.of(record)
            has_missed = (outcome.wheel or tests.gpu["skipped"]) and not tests.gpu["passed"]
            if not (has_missed and gpus and gpus != record["gpus"]):
                about = {key: record[key] for key in ("by", "torch") if key in record}
                python, hashes = record.get("python", wanted.python), record.get("packages", {})
                return Check(python, about, tests, hashes, is_reused=True)
        return None

    def add(self, outcome: Outcome, check: Check, gpus: Sequence[str]) -> None:
        """A wheel's failure takes back its earlier pass."""
        record = {**check.tests.as_json(), "gpus": gpus}
        if outcome.wheel:
            records = [one for one in self.of_wheel(outcome.wheel) if not _is_about(one, check)]
            records += [] if check.error else [{**check.about, "python": check.python, **record}]
            self._records.put(["wheel passes", outcome.wheel.sha256], records)
        elif not check.error:
            variant, has_run = outcome.plan.variant, check.tests.gpu["passed"]
            names = Host.detect().gpus_for(variant) if has_run else []
            facts = {"packages": check.hashes, "gpu": ", ".join(dict.fromkeys(names)) or None}
            self._records.put(self._key(outcome, check), {**record, **facts, "date": timestamp()})

    def of_wheel(self, wheel: Artifact) -> list[Any]:
        return self._records.get(["wheel passes", wheel.sha256]) or []

    def failure(self, wheel: Artifact) -> str | None:
        """The PyTorch beside which it has failed the suite, unless `wheels` has passed it since."""
        return self._records.get(["wheel failure", wheel.sha256])

    def set_failure(self, wheel: Artifact, torch: str | None) -> None:
        if torch != self.failure(wheel):
            self._records.put(["wheel failure", wheel.sha256], torch)

    def entry(self, outcome: Outcome) -> Entry:
        """Of a variant that passed. A package that only served a build is no part of it."""
        trials, by = [], "build-all" if outcome.plan.variant.is_native else EMULATED
        for check in outcome.checks:
            record = self._records.get(self._key(outcome, check))
            gpu, date = record["gpu"], record["date"]
            trials.append(make_trial(by, check.python, gpu, date, check.tests, True))
        files = [build.file for build in outcome.plan.builds if build.file in outcome.hashes]
        return make_entry(outcome.plan.id, {file: outcome.hashes[file] for file in files}, trials)

    def _key(self, outcome: Outcome, check: Check) -> object:
        plan = outcome.plan
        builds = [[self._store.artifact(build).sha256, build.promises] for build in plan.builds]
        tests = [[test.script, test.requirements] for _, test in plan.tests]
        return [plan.id, plan.variant.is_native, check.python, builds, tests, audit_digest()]


def _is_about(record: dict[str, Any], check: Check) -> bool:
    return check.about.items() <= record.items() and check.python in (None, record["python"])
