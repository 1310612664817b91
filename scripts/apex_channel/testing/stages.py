"""What `wheels` and `build-all` both do to a wheel: pack and audit it, test it, and shelve it."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

from apex_channel.build.audit.wheel import audit
from apex_channel.build.jobs import Factory
from apex_channel.build.pack import pack, unpack
from apex_channel.build.scheduler import Step
from apex_channel.channel.packages import Hashes
from apex_channel.net.solver import Machine
from apex_channel.plan.wheels import WheelPlan, runs_on
from apex_channel.testing.checks import run_checks
from apex_channel.testing.outcome import EXIT_CODES, Check, Result, first_failure
from apex_channel.testing.passes import gpus_for
from apex_channel.testing.runner import Runner
from apex_channel.testing.shelf import Run, Shelf
from apex_channel.testing.variants import TEST_MEMORY
from apex_channel.testing.wheel_outcome import Packed, WheelOutcome
from apex_channel.util.errors import AuditError, BuildError, SuiteError
from apex_channel.util.files import display, scratch_folder, sha256

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


@dataclass(frozen=True)
class WheelTest:
    run: Run
    title: str
    log: str
    install: Callable[[Runner], None]  # Makes the runner's environment, with the wheel in it.
    tests: str  # The shipped module or package.


@dataclass
class Stages:
    factory: Factory
    machine: Machine
    test_timeout: float

    @cached_property
    def shelf(self) -> Shelf:
        return Shelf(self.factory.output)

    def reuse(self, outcome: WheelOutcome, tested: Hashes | None = None) -> bool:
        """Whether the wheel is packed already. `tested` are the bytes that it must be made of."""
        outcome.wheel = self.shelf.find(outcome.plan, tested)
        if outcome.wheel:
            self.factory.progress.note(f"reuse {outcome.wheel.path.name}")
        return outcome.wheel is not None

    def packing(self, outcome: WheelOutcome, tested: Hashes | None = None) -> Step:
        after = self.factory.steps_of(outcome.plan.builds)
        return Step(partial(self._pack, outcome, tested), TEST_MEMORY, after=after)

    def testing(self, outcome: WheelOutcome, test: WheelTest) -> Step:
        check = Check(test.run["python"], Result.TEST_FAILED)  # Until it has passed.
        outcome.checks[test.run["torch"]] = check
        action = partial(self._test, outcome, test, check)
        return Step(action, TEST_MEMORY, uses_gpu=bool(self.gpus(outcome.plan)))

    def gpus(self, plan: WheelPlan) -> list[str]:
        return gpus_for(plan.variant, self.machine) if runs_on(plan.variant, self.machine) else []

    def conclude(self, outcome: WheelOutcome) -> None:
        """Puts a wheel that has passed into output/wheels."""
        failures = (check.failure for check in outcome.checks.values())
        outcome.result = outcome.result or first_failure(failures) or self._shelve(outcome)
        if outcome.result in EXIT_CODES and outcome.result != Result.PUBLISH_FAILED:
            self.shelf.withdraw(outcome.plan)

    def _pack(self, outcome: WheelOutcome, tested: Hashes | None, _jobs: int) -> None:
        plan, factory = outcome.plan, self.factory
        if not factory.are_built(plan.builds):
            outcome.result = Result.BUILD_FAILED
            return
        started = time.monotonic()
        log = factory.output.log(f"wheel-{plan.toolkit}")
        try:
            with (
                factory.progress.step(f"pack and audit the {plan.toolkit} wheel", log),
                scratch_folder(factory.scratch) as scratch,
            ):
                hashes = {build.file: sha256(factory.store.path(build)) for build in plan.builds}
                if tested is not None and (others := hashes.items() - tested.items()):
                    raise AuditError(
                        f"{min(others)[0]} did not pass the tests of {plan.variant.id}. Make "
                        f"{plan.modules.name} require it. If it does, run `clean` and run again."
                    )
                packages = unpack(plan, factory.store, scratch)
                wheel = pack(plan, packages, scratch)
                if faults := audit(wheel, plan, packages, scratch / "audit"):
                    raise AuditError("\n".join(["the audit found:", *faults]))
                wheel = wheel.rename(factory.scratch / wheel.name)
                outcome.wheel = Packed(wheel, sha256(wheel), hashes)
        except BuildError:
            outcome.result = Result.BUILD_FAILED
        except AuditError:
            outcome.result = Result.AUDIT_FAILED
        outcome.build_seconds += time.monotonic() - started

    def _test(self, outcome: WheelOutcome, test: WheelTest, check: Check, _jobs: int) -> None:
        assert outcome.wheel is not None
        gpus, started = self.gpus(outcome.plan), time.monotonic()
        log = self.factory.output.log(test.log)
        with (
            suppress(SuiteError),
            self.factory.progress.step(f"test {test.title}", log),
            scratch_folder(self.factory.scratch) as scratch,
        ):
            # PyPI's PyTorch sees a GPU even where this wheel has no code that could run on it.
            prefix, variables = scratch / "env", {} if gpus else NO_GPU
            test.install(Runner(prefix, scratch, log, variables=variables))
            runner = Runner(prefix, scratch, log, self.test_timeout, variables)
            run_checks(runner, outcome.plan, test.tests, check.tests)
            check.failure = None
        check.seconds = time.monotonic() - started
        self.shelf.remember(outcome.wheel, test.run, check, gpus)

    def _shelve(self, outcome: WheelOutcome) -> Result:
        assert outcome.wheel is not None
        try:
            outcome.wheel = self.shelf.publish(outcome.plan, outcome.wheel)
        except OSError as error:
            self.factory.progress.note(
                f"cannot publish to {display(self.factory.output.wheels)}: {error}. Check the "
                "folder's permissions and the disk, then run again.",
                "bold red",
            )
            return Result.PUBLISH_FAILED
        return Result.PUBLISHED
