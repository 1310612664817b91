"""The manual's commands parse, and its links lead somewhere."""

import re
import shlex

import pytest
import tomllib

from apex_channel.cli import parser
from apex_channel.plan.planner import select
from apex_channel.plan.variant_files import load_variants
from apex_channel.util.layout import Project
from toy import CHECKOUT

PAGES = [*CHECKOUT.glob("*.md"), *sorted(CHECKOUT.glob("docs/**/*.md"))]
MANIFEST = tomllib.loads((CHECKOUT / "pixi.toml").read_text())
TASKS = {
    name: task["cmd"]
    for table in (MANIFEST, *MANIFEST["feature"].values())
    for name, task in table.get("tasks", {}).items()
}
# The toolkit that CONTRIBUTING.md adds.
IMAGINED = {"cuda134"}


def shown(page):
    """The arguments of each `pixi run` and `apex-channel` in the page's shell blocks."""
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        for line in block.replace("\\\n", " ").splitlines():
            if found := re.search(r"(?:pixi run|^ *apex-channel) (.*)", line):
                words = shlex.split(found[1], comments=True)
                ends = [at for at, word in enumerate(words) if word in ("&&", "|", ">", ">>")]
                yield words[: min(ends, default=None)]


COMMANDS = [words for page in PAGES for words in shown(page)]


def test_every_command_of_the_driver_has_a_task():
    assert set(parser.COMMANDS) <= TASKS.keys()
    assert len(COMMANDS) > 20


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_a_command_that_is_shown_parses(words):
    if words[0] == "rattler-build":
        assert (CHECKOUT / words[words.index("--recipe") + 1]).exists()
    elif not TASKS[words[0]].startswith("python -m apex_channel "):
        assert words[1:] == []
    elif words[0] in ("plan", "build-all", "build-shared") and "--project" not in words:
        patterns = [one for one in parser.parse(words).only if one not in IMAGINED]
        select(load_variants(Project(CHECKOUT)), patterns)
    else:
        assert parser.parse(words).command


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
