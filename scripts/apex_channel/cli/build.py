"""The commands that plan and build."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from apex_channel.build.builders import Builder
from apex_channel.build.queue import BuildQueue
from apex_channel.build.sdist import build_sdist, write_sdist
from apex_channel.channel.backends import open_channel
from apex_channel.channel.channels import Channel
from apex_channel.channel.passed_wheels import write_index
from apex_channel.channel.targets import Target
from apex_channel.cli import report, runs
from apex_channel.cli.publish import destination, require_apart
from apex_channel.net.pip import Pip
from apex_channel.net.solver import Solver
from apex_channel.net.tools import RATTLER_BUILD, Tools
from apex_channel.plan.planner import AUTO, Planner, VariantPlan
from apex_channel.plan.renders import Renderer
from apex_channel.plan.shards import find_job, github_matrices, shared_jobs
from apex_channel.plan.upstream import Upstream
from apex_channel.plan.variant_files import load_variants
from apex_channel.plan.wheels import WheelPlan, WheelPlanner
from apex_channel.testing.outcome import Result, exit_code
from apex_channel.testing.pipeline import Pipeline
from apex_channel.testing.torches import Torches, find_pythons
from apex_channel.testing.wheels import WheelPipeline
from apex_channel.util.errors import InputError, UnavailableError
from apex_channel.util.files import display
from apex_channel.util.layout import Output, Project, exchange_folder, find_project, memo_folder
from apex_channel.util.memo import Memo
from apex_channel.util.platforms import MACHINES, NATIVE
from apex_channel.util.progress import Progress, make_console

# For how long a build trusts the solver's answers. plan always asks again.
SOLVE_LIFETIME_SECONDS = 6 * 3600


def run_plan(options: argparse.Namespace) -> int:
    planner = _planner(options, solve_lifetime=0)
    plans = planner.plan(options.only, options.all_pythons, everywhere=True)
    if options.github_matrix:
        matrices = github_matrices(plans)
        lines = (f"{name}={json.dumps(matrix)}" for name, matrix in matrices.items())
        print(json.dumps(matrices, indent=2) if options.json else "\n".join(lines))
    elif options.json:
        print(report.plan_json(plans))
    else:
        make_console().print(report.plan_table(plans))
    if uncovered := planner.uncovered(plans):
        print(
            f"The channel has PyTorch builds that no variant covers: {', '.join(uncovered)}\n"
            'To test beside one, add its minor to "pytorch" in the variant file of its toolkit.',
            file=sys.stderr if options.json or options.github_matrix else sys.stdout,
        )
    _require_available(options, plans)
    return 0


def run_build_all(options: argparse.Namespace) -> int:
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
    with _building(options, channel, choose, exchange) as (plans, project, queue):
        output.report.unlink(missing_ok=True)
        output.wheels_report.unlink(missing_ok=True)
        pipeline = WheelPipeline(queue)
        variants = pipeline.variants(plans, force)
        report.write_report(variants, output.report)
        wheels = pipeline.of_variants(variants, project)
        write_index(output.wheels)
        if wheels:
            report.write_wheel_report(wheels, output.wheels_report)
    console = make_console()
    console.print("", report.outcome_table(variants) if variants else "This shard has no variant.")
    if wheels:
        console.print("", report.outcome_table(wheels))
    return exit_code([*variants, *wheels], is_part=bool(options.shard))


def run_build_shared(options: argparse.Namespace) -> int:
    if options.job is not None and options.shard:
        raise InputError("--job and --shard both choose a part. Give one of them.")

    def choose(plans: list[VariantPlan]) -> list[VariantPlan]:
        jobs = shared_jobs(plans)
        if options.job is not None:
            jobs = [find_job(jobs, options.job)]
        elif options.shard:
            jobs = options.shard.take(jobs)
        return [plan for job in jobs for plan in job.plans()]

    with _building(options, choose=choose) as (plans, _, queue):
        return exit_code(Pipeline(queue).variants(plans), is_part=True)


def run_wheels(options: argparse.Namespace) -> int:
    output, rocm_index = Output(options.output), runs.torch_index(options.torch_index)
    pythons = find_pythons(options.python, output.torch_cache)
    memo = Memo(memo_folder() / "solves", SOLVE_LIFETIME_SECONDS)

    def plan(planner: Planner) -> list[WheelPlan]:
        pip = Pip(planner.renderer.tools.solver.network, memo)
        return WheelPlanner(planner, pip, [*pythons], options.torch, rocm_index).plan(options.only)

    with _building(options, plan=plan) as (plans, project, queue):
        output.wheels_report.unlink(missing_ok=True)
        torches = Torches(output.torch_cache, pythons, queue.run.solver)
        outcomes = WheelPipeline(queue).beside_pips_torch(plans, torches)
        report.write_wheel_report(outcomes, output.wheels_report)
        paths = [o.wheel.path for o in outcomes if o.wheel and o.result == Result.PUBLISHED]
        paths += [build_sdist(project, output.wheels)] if paths else []
        write_index(output.wheels)
    make_console().print("", report.outcome_table(outcomes))
    print(*map(display, paths), sep="\n")
    return exit_code(outcomes)


def run_sdist(options: argparse.Namespace) -> int:
    print(display(write_sdist(find_project(options.project), options.to)))
    return 0


@contextmanager
def _building(
    options: argparse.Namespace,
    channel: Channel | None = None,
    choose: Callable[[list[Any]], list[Any]] = list,
    exchange: Path | None = None,
    plan: Callable[[Planner], list[Any]] | None = None,
) -> Iterator[tuple[list[Any], Project, BuildQueue]]:
    """Every part plans the whole, so that it makes the choices that a single run would."""
    if vars(options).get("shard") and AUTO in options.only:
        raise InputError(f"--only {AUTO} differs between machines. With --shard, give a glob.")
    planner = _planner(options, SOLVE_LIFETIME_SECONDS)
    runs.withhold_credentials((tools := planner.renderer.tools).solver)
    progress = Progress(make_console())
    with progress.live(), progress.activity("plan"):
        plans = plan(planner) if plan else planner.plan(options.only, options.all_pythons)
    if not (options.only or plan or planner.has_runners):
        for platform in {variant.platform for variant in planner.variants} - {NATIVE}:
            progress.note(f"leave out {platform}. To cross-build: --only '*-{MACHINES[platform]}'")
    _require_available(options, plans)
    plans = choose(plans)
    with runs.start(options, tools.solver, progress) as run:
        channel = channel or open_channel(Target.of_folder(run.output.channel))
        builder = Builder(tools, planner.renderer.builder)
        yield plans, planner.renderer.project, BuildQueue(run, builder, channel, exchange)


def _planner(options: argparse.Namespace, solve_lifetime: float) -> Planner:
    project, tools = find_project(options.project), Tools(solver := Solver())
    variants, builder = load_variants(project), vars(options).get("builder", RATTLER_BUILD)
    renderer = Renderer(project, tools, Memo(memo_folder() / "renders"), builder)
    upstream = Upstream(solver, Memo(memo_folder() / "solves", solve_lifetime))
    has_runners = bool(vars(options).get("github_matrix") or vars(options).get("job"))
    return Planner(variants, renderer, upstream, options.jobs, has_runners)


def _require_available(options: argparse.Namespace, plans: list[VariantPlan]) -> None:
    reasons = [f"{plan.id}: {plan.obstacle}" for plan in plans if not plan.available]
    if reasons and options.strict:
        headline = "some variants are unavailable. Leave them out with --only, or drop --strict."
        raise UnavailableError("\n".join([headline, *reasons]))
