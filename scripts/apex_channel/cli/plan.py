"""The command `plan`."""

import argparse
import sys

from apex_channel.cli import report
from apex_channel.cli.options import Commands, add_planning, make_planner, require_available
from apex_channel.plan.shards import github_matrices
from apex_channel.util.progress import make_console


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


def _plan(options: argparse.Namespace) -> int:
    planner, _, _ = make_planner(options, solve_lifetime=0)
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
