"""The commands `plan`, `build-all` and `build-shared`."""

import argparse
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from apex_channel.build.builders import Builder
from apex_channel.build.queue import BuildQueue
from apex_channel.build.run import Run
from apex_channel.channel.backends import open_channel
from apex_channel.channel.targets import Target
from apex_channel.cli import report
from apex_channel.cli.options import (
    Commands,
    add_output,
    add_planning,
    folder,
    make_planner,
    require_available,
    start_run,
    withhold_credentials,
)
from apex_channel.cli.publish import KINDS, add_publishing, destination, require_apart, target
from apex_channel.plan.planner import AUTO, VariantPlan
from apex_channel.plan.shards import Shard, find_job, github_matrices, shared_jobs
from apex_channel.testing.outcome import exit_code
from apex_channel.testing.pipeline import Pipeline
from apex_channel.testing.wheels import WheelPipeline
from apex_channel.util.errors import InputError
from apex_channel.util.layout import CHANNEL_NAME, Output, Project, exchange_folder
from apex_channel.util.progress import Progress, make_console


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("plan", help="list the variants and the builds that each needs")
    add_planning(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--github-matrix",
        action="store_true",
        help="print the jobs of a GitHub Actions workflow, as lines for $GITHUB_OUTPUT",
    )
    parser.set_defaults(command=_plan)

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


def _plan(options: argparse.Namespace) -> int:
    planner, _ = make_planner(options, solve_lifetime=0)
    plans = planner.plan(options.only, options.all_pythons)
    if options.github_matrix:
        print(report.matrices_text(github_matrices(plans), options.json))
    elif options.json:
        print(report.plan_json(plans))
    else:
        make_console().print(report.plan_table(plans))
    if uncovered := planner.uncovered(plans):
        is_parsed = options.json or options.github_matrix
        print(report.uncovered_note(uncovered), file=sys.stderr if is_parsed else sys.stdout)
    if options.strict:
        require_available(plans)
    return 0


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
    choose = options.shard.plans if options.shard else list
    exchange = options.exchange or (exchange_folder() if options.shard else None)
    # A shard's own channel has only a part of each release, and no users.
    force = options.force or bool(options.shard and not options.to)
    with _planned(options, choose) as (plans, project, builder, run):
        output.report.unlink(missing_ok=True)
        output.wheels_report.unlink(missing_ok=True)
        pipeline = WheelPipeline(BuildQueue(run, builder, channel, exchange))
        variants = pipeline.variants(plans, force)
        report.write_report(variants, output.report)
        wheels = pipeline.of_variants(variants, project)
        pipeline.queue.wheel_store.write_index()
        if wheels:
            report.write_wheel_report(wheels, output.wheels_report)
    console = make_console()
    console.print("", report.outcome_table(variants) if variants else "This shard has no variant.")
    if wheels:
        console.print("", report.outcome_table(wheels))
    return exit_code([*variants, *wheels], is_part=bool(options.shard))


def _build_shared(options: argparse.Namespace) -> int:
    def choose(plans: list[VariantPlan]) -> list[VariantPlan]:
        jobs = shared_jobs(plans)
        if options.job is not None:
            jobs = [find_job(jobs, options.job)]
        elif options.shard:
            jobs = options.shard.take(jobs)
        return [plan for job in jobs for plan in job.plans()]

    channel = open_channel(Target.of_folder(Output(options.output).channel))
    with _planned(options, choose) as (plans, _, builder, run):
        return exit_code(Pipeline(BuildQueue(run, builder, channel)).variants(plans), is_part=True)


@contextmanager
def _planned(
    options: argparse.Namespace, choose: Callable[[list[VariantPlan]], list[VariantPlan]]
) -> Iterator[tuple[list[VariantPlan], Project, Builder, Run]]:
    """Every part plans the whole, so that it makes the choices that a single run would."""
    if options.shard and AUTO in options.only:
        raise InputError(f"--only {AUTO} differs between machines. With --shard, give a glob.")
    planner, builder = make_planner(options)
    withhold_credentials(solver := builder.tools.solver)
    progress = Progress(make_console())
    with progress.live(), progress.activity("plan"):
        plans = planner.plan(options.only, options.all_pythons)
    if options.strict:
        require_available(plans)
    plans = choose(plans)
    with start_run(options, solver, progress) as run:
        yield plans, planner.renderer.project, builder, run


def _shard(text: str) -> Shard:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError("expected I/N with I from 1 to N, such as 2/4")
    return Shard(int(match[1]), int(match[2]))
