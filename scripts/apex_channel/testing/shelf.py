"""output/wheels, and the memory of what each wheel was made from and has passed."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from apex_channel import __version__
from apex_channel.build import pack
from apex_channel.channel.packages import Hashes
from apex_channel.channel.passed_wheels import record_path
from apex_channel.cli.report import tallies
from apex_channel.plan.wheels import WheelPlan
from apex_channel.testing.outcome import Check
from apex_channel.testing.passes import audit_digest
from apex_channel.testing.wheel_outcome import Packed
from apex_channel.util.files import copy_atomically, replacing, sha256
from apex_channel.util.junit import Tally
from apex_channel.util.layout import Output
from apex_channel.util.memo import Memo

RECORD_FORMAT = 1
# What tells one test of a wheel from another: `by` (the command), `python`, `torch`, and for
# build-all the `variant`.
Run = Mapping[str, str]


class Shelf:
    def __init__(self, output: Output) -> None:
        self._folder = output.wheels
        self._memo = Memo(output.passes)

    def find(self, plan: WheelPlan, tested: Hashes | None = None) -> Packed | None:
        """The wheel of these builds, if it is there, unaltered, and of the `tested` bytes."""
        if known := self._memo.get(_key(plan)):
            path = self._folder / plan.toolkit / known["file"]
            is_tested = tested is None or known["packages"].items() <= tested.items()
            if is_tested and path.is_file() and sha256(path) == known["sha256"]:
                return Packed(path, known["sha256"], known["packages"])
        return None

    def passed(self, wheel: Packed, run: Run, gpus: list[str]) -> tuple[str, Check] | None:
        """A pass that has these fields, with its PyTorch.

        One without GPU tests does not count once there is another GPU.
        """
        for one in self._passes(wheel):
            is_stale = gpus and gpus != one["gpus"] and not one["gpu_tests"]["passed"]
            if run.items() <= one.items() and not is_stale:
                tests = Tally(Counter(one["tests"]), Counter(one["gpu_tests"]))
                return one["torch"], Check(one["python"], tests=tests, is_reused=True)
        return None

    def remember(self, wheel: Packed, run: Run, check: Check, gpus: list[str]) -> None:
        """A failure takes back an earlier pass."""
        passes = [one for one in self._passes(wheel) if not run.items() <= one.items()]
        if not check.failure:
            passes.append({**run, **tallies(check.tests), "gpus": gpus})
        self._memo.put(["wheel passes", wheel.sha256], passes)

    def failure(self, wheel: Packed) -> str | None:
        """The PyTorch beside which it has failed the suite, unless `wheels` has passed it since."""
        return self._memo.get(["wheel failure", wheel.sha256])

    def set_failure(self, wheel: Packed, torch: str | None) -> None:
        if torch != self.failure(wheel):
            self._memo.put(["wheel failure", wheel.sha256], torch)

    def publish(self, plan: WheelPlan, wheel: Packed) -> Packed:
        """It takes the place of the toolkit's earlier wheel."""
        target = self._folder / plan.toolkit / wheel.path.name
        if target != wheel.path:
            copy_atomically(wheel.path, target)
        origin = {"sha256": wheel.sha256, "packages": wheel.packages}
        tests = [{k: v for k, v in one.items() if k != "gpus"} for one in self._passes(wheel)]
        content = {"format": RECORD_FORMAT, **origin, "toolkit": plan.toolkit, "tests": tests}
        data, record = json.dumps(content, indent=2).encode() + b"\n", record_path(target)
        if not record.is_file() or record.read_bytes() != data:
            with replacing(record) as file:
                file.write(data)
        self._memo.put(_key(plan), {"file": target.name, **origin})
        for earlier in set(self._wheels(plan)) - {target}:
            record_path(earlier).unlink(missing_ok=True)
            earlier.unlink()
        return wheel._replace(path=target)

    def withdraw(self, plan: WheelPlan) -> None:
        """Without its record, an earlier wheel is not uploaded in place of one that failed."""
        for wheel in self._wheels(plan):
            record_path(wheel).unlink(missing_ok=True)

    def _wheels(self, plan: WheelPlan) -> list[Path]:
        return list((self._folder / plan.toolkit).glob(f"apex-*+{plan.toolkit}-*.whl"))

    def _passes(self, wheel: Packed) -> list[Any]:
        return self._memo.get(["wheel passes", wheel.sha256]) or []


def _key(plan: WheelPlan) -> object:
    return [
        "wheel",
        __version__,
        pack.FORMAT,
        audit_digest(),
        plan.toolkit,
        [[b.id, b.digest] for b in plan.builds],
    ]
