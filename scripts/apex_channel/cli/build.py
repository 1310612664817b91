"""The commands `build-all` and `build-shared`."""

import argparse
import re
from collections.abc import Callable

from apex_channel.build.exchange import Exchange
from apex_channel.build.jobs import Factory
from apex_channel.channel.backends import open_channel
from apex_channel.channel.channels import Channel
from apex_channel.channel.targets import Target
from apex_channel.cli import report
from apex_channel.cli.options import (
    Commands,
    add_output,
    add_planning,
    compiler_cache,
    folder,
    make_planner,
    make_scheduler,
    require_available,
    withhold_credentials,
)
from apex_channel.cli.publish import KINDS, add_publishing, destination, require_apart, target
from apex_channel.plan.planner import AUTO, VariantPlan
from apex_channel.plan.shards import Shard, find_job, shared_jobs
from apex_channel.testing import wheel_outcome as wheel_report
from apex_channel.testing.from_variants import VariantWheels
from apex_channel.testing.outcome import Outcome, exit_code, exit_code_of
from apex_channel.testing.variants import Pipeline
from apex_channel.testing.wheel_outcome import WheelOutcome
from apex_channel.util.errors import InputError
from apex_channel.util.layout import CHANNEL_NAME, Output, exchange_folder
from apex_channel.util.progress import Progress, make_console

# For how long build-all trusts the solver's answers. plan always asks again.
SOLVE_LIFETIME_SECONDS = 6 * 3600


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("build-all", help="build, test and publish variants and wheels")
    add_planning(parser)
    add_output(parser)
    parser.add_argument(
        "--to",
        type=target,
        metavar="TARGET",
        help=f"the channel to publish to: {KINDS} (default: {CHANNEL_NAME} in the output folder)",
    )
    add_publishing(parser)
    parser.add_argument(
        "--shard",
        type=_shard,
        metavar="I/N",
        help="only the Ith of N parts of the variants, from 1; give each part its own --output",
    )
    parser.add_argument(
        "--exchange",
        type=folder,
        metavar="FOLDER",
        help="a folder that all shards can reach, so that each package is built once "
        "(default with --shard: ~/.cache/apex-channel/exchange)",
    )
    parser.set_defaults(command=_build_all)

    parser = commands.add_parser(
        "build-shared", help="only build the packages that variants share, to hand them on"
    )
    add_planning(parser)
    add_output(parser)
    part = parser.add_mutually_exclusive_group()
    part.add_argument("--job", metavar="ID", help="only this job of `plan --github-matrix`")
    part.add_argument("--shard", type=_shard, metavar="I/N", help="only the Ith of N parts")
    parser.set_defaults(command=_build_shared)


def _build_all(options: argparse.Namespace) -> int:
    output = Output(options.output)
    to = destination(options.to or Target.of_folder(output.channel), options.visibility)
    require_apart(to, output)
    if options.shard and options.shard.count > 1 and to.folder != output.channel:
        raise InputError(
            "--shard with --to would publish a part of a release. Leave out --to, and when all "
            f"shards are done, run: upload --output FIRST --output SECOND ... --to {to.name}"
        )
    channel = open_channel(to)
    if options.to:  # Not only after an hour of building.
        channel.check()
    exchange = Exchange(options.exchange or (exchange_folder() if options.shard else None))
    choose = options.shard.plans if options.shard else list
    outcomes, wheels = _run(options, choose, channel, exchange, publishes=True)
    console = make_console()
    console.print()
    console.print(report.outcome_table(outcomes) if outcomes else "This shard has no variant.")
    if wheels:
        console.print()
        console.print(wheel_report.outcome_table(wheels))
    results = {one.result for one in outcomes} | {one.result for one in wheels}
    return exit_code_of(results, is_part=bool(options.shard))


def _build_shared(options: argparse.Namespace) -> int:
    def choose(plans: list[VariantPlan]) -> list[VariantPlan]:
        jobs = shared_jobs(plans)
        if options.job is not None:
            jobs = [find_job(jobs, options.job)]
        elif options.shard:
            jobs = options.shard.take(jobs)
        return [plan for job in jobs for plan in job.plans()]

    channel = open_channel(Target.of_folder(Output(options.output).channel))
    outcomes, _ = _run(options, choose, channel, Exchange(None), publishes=False)
    return exit_code(outcomes, is_part=True)


def _run(
    options: argparse.Namespace,
    choose: Callable[[list[VariantPlan]], list[VariantPlan]],
    channel: Channel,
    exchange: Exchange,
    publishes: bool,
) -> tuple[list[Outcome], list[WheelOutcome]]:
    """Every part plans the whole, so that it makes the choices that a single run would."""
    if options.shard and AUTO in options.only:
        raise InputError(f"--only {AUTO} differs between machines. With --shard, give a glob.")
    output = Output(options.output)
    planner, builder, solver = make_planner(options, SOLVE_LIFETIME_SECONDS)
    withhold_credentials(solver)
    progress = Progress(make_console())
    with progress.live(), progress.activity("plan"):
        plans = planner.plan(options.only, options.all_pythons)
    if options.strict:
        require_available(plans)
    plans = choose(plans)
    with output.claim() as scratch, progress.live():
        if publishes:
            output.report.unlink(missing_ok=True)
            output.wheels_report.unlink(missing_ok=True)
        factory = Factory(
            builder, progress, output, channel, scratch, compiler_cache(output), exchange
        )
        scheduler = make_scheduler(options, output)
        # A shard's own channel has only a part of each release, and no users.
        force = publishes and (options.force or bool(options.shard and not options.to))
        outcomes = Pipeline(factory, solver, scheduler, force).run(plans)
        if not publishes:
            return outcomes, []
        report.write_report(outcomes, output.report)
        wheels = VariantWheels(factory, solver, scheduler, planner.renderer.project).run(outcomes)
        if wheels:
            wheel_report.write_report(wheels, output.wheels_report)
    return outcomes, wheels


def _shard(text: str) -> Shard:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError("expected I/N with I from 1 to N, such as 2/4")
    return Shard(int(match[1]), int(match[2]))
