"""Replays a GitHub Actions workflow, with each job in a fresh folder as on a fresh runner.

It knows what the project's workflows use, and raises on any other action.
"""

import fnmatch
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import tomllib
from ruamel.yaml import YAML

from toy import CHECKOUT, DRIVER_ENVIRONMENT

WORKFLOWS = {
    path.name: YAML(typ="safe").load(path) for path in CHECKOUT.glob(".github/workflows/*.yml")
}
MANIFEST = tomllib.loads((CHECKOUT / "pixi.toml").read_text())
# It deletes the programs of a runner that GitHub discards, so it is never replayed.
FREE_DISK = "./.github/actions/free-disk"
EXPRESSION = re.compile(r"\$\{\{(.*?)\}\}")
OPERATORS = {"&&": " and ", "||": " or ", "!": " not "}


class Context(dict):
    """Names ignore case, and an absent one is empty."""

    def __getitem__(self, name):
        value = next((v for key, v in self.items() if key.lower() == name.lower()), "")
        return Context(value) if isinstance(value, dict) else value

    __getattr__ = __getitem__


def evaluate(expression, contexts):
    code = re.sub(r"'[^']*'|&&|\|\||!(?!=)", lambda m: OPERATORS.get(m[0], m[0]), expression)
    functions = {"format": str.format, "fromJSON": json.loads, "always": lambda: True}
    functions["startsWith"] = str.startswith
    return eval(code.strip(), functions, {name: Context(one) for name, one in contexts.items()})


def expand(value, contexts):
    if isinstance(value, dict):
        return {key: expand(one, contexts) for key, one in value.items()}
    if not isinstance(value, str):
        return value
    if value.count("${{") == 1 and (whole := EXPRESSION.fullmatch(value)):
        return evaluate(whole[1], contexts)
    return EXPRESSION.sub(lambda found: str(evaluate(found[1], contexts)), value)


def make_repository(project: Path, commands: dict[str, str]) -> None:
    """Gives a project the checkout's tasks, but for `commands`. They use this environment."""
    commands = {name: task["cmd"] for name, task in MANIFEST["tasks"].items()} | commands
    lines = ['[workspace]\nchannels = []\nplatforms = ["linux-64"]\n[tasks]']
    lines += [f"{name} = {json.dumps(command)}" for name, command in commands.items()]
    (project / "pixi.toml").write_text("\n".join(lines))
    (project / "scripts").mkdir()
    shutil.copy(CHECKOUT / "scripts/pixi", project / "scripts")


@dataclass
class Job:
    name: str
    runner: str
    folder: Path
    log: str = ""
    has_failed: bool = False

    @property
    def summary(self):
        return (self.folder / "summary").read_text()


@dataclass
class Run:
    repository: Path
    folder: Path
    contexts: dict  # github, vars, secrets and inputs.
    jobs: list[Job] = field(default_factory=list)
    outputs: dict = field(default_factory=dict)  # By job, of the workflow that ended last.

    def workflow(self, name, contexts=None):
        """Returns whether every job passed. The job `check` is left out: it runs these tests."""
        contexts, passed, needs = contexts or self.contexts, {}, {}
        for job_id, job in WORKFLOWS[name]["jobs"].items():
            waits = [job["needs"]] if isinstance(job.get("needs"), str) else job.get("needs", [])
            seen = {**contexts, "needs": {one: needs.get(one) for one in waits}}
            if job_id == "check" or not evaluate(job.get("if", "True"), seen):
                continue
            if not all(passed.get(one) for one in waits):
                passed[job_id] = False
            elif "uses" in job:
                called = Path(job["uses"]).name
                passed[job_id] = self.workflow(called, contexts | {"secrets": {}})
                outputs = expand(WORKFLOWS[called]["on"]["workflow_call"], {"jobs": self.outputs})
                needs[job_id] = {"outputs": {k: v["value"] for k, v in outputs["outputs"].items()}}
            else:
                results = [self._job(job_id, job, seen | {"matrix": m}) for m in _cells(job, seen)]
                passed[job_id] = None not in results
                needs[job_id] = {"outputs": results[-1]}
        self.outputs = needs
        return all(passed.values())

    def _job(self, job_id, definition, contexts):
        """Returns its outputs, or None if it failed."""
        folder = self.folder / f"runner-{len(self.jobs)}"
        job = Job(job_id, expand(definition["runs-on"], contexts), folder)
        self.jobs.append(job)
        contexts = contexts | {"steps": {}}
        for step in definition["steps"]:
            if job.has_failed and step.get("if") != "always()":
                continue
            step = expand(step, contexts)
            if "run" in step:
                contexts["steps"][step.get("id", "")] = {"outputs": self._command(job, step)}
            elif step["uses"] != FREE_DISK:
                action = re.fullmatch(r"actions/([a-z-]+)@v\d+", step["uses"])[1]
                getattr(self, "_" + action.replace("-", "_"))(folder / "work", step["with"])
        return None if job.has_failed else expand(definition.get("outputs", {}), contexts)

    def _command(self, job, step):
        outputs = job.folder / "outputs"
        outputs.write_text("")
        env = {k: v for k, v in DRIVER_ENVIRONMENT.items() if not k.startswith("PIXI")}
        env |= step.get("env", {})
        pixi = [os.path.dirname(os.environ["PIXI_EXE"])] if "PIXI_EXE" in os.environ else []
        env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *pixi, env["PATH"]])
        env |= {"GITHUB_OUTPUT": str(outputs), "GITHUB_STEP_SUMMARY": str(job.folder / "summary")}
        env |= {"XDG_CACHE_HOME": str(job.folder / "cache")}
        result = subprocess.run(
            ["bash", "-e", "-c", step["run"]],
            cwd=job.folder / "work",
            env=env,
            capture_output=True,
            encoding="utf-8",
        )
        job.log += result.stdout + result.stderr
        job.has_failed |= result.returncode != 0
        return dict(line.split("=", 1) for line in outputs.read_text().splitlines())

    def _checkout(self, work, options):
        shutil.copytree(self.repository, work)

    def _upload_artifact(self, work, options):
        """Paths start at their common folder. Hidden files and permissions are lost."""
        paths = [work / line for line in options["path"].splitlines()]
        files = [file for path in paths for file in [path, *path.rglob("*")] if file.is_file()]
        assert files or options.get("if-no-files-found") != "error"
        artifact = self.folder / "artifacts" / options["name"]
        assert not artifact.exists()
        for file in files:
            name = file.relative_to(os.path.commonpath(paths))
            if not any(part.startswith(".") for part in name.parts):
                (artifact / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, artifact / name)

    def _download_artifact(self, work, options):
        assert "name" in options or options["merge-multiple"]
        pattern = options.get("name") or options["pattern"]
        braces = re.fullmatch(r"\{(.*,.*)\}", pattern)
        globs = braces[1].split(",") if braces else [pattern]
        for artifact in self.folder.glob("artifacts/*"):
            if any(fnmatch.fnmatch(artifact.name, glob) for glob in globs):
                shutil.copytree(artifact, work / options["path"], dirs_exist_ok=True)


def _cells(job, contexts):
    matrix = expand(job.get("strategy", {}).get("matrix", {"include": [{}]}), contexts)
    ((key, values),) = matrix.items()
    return values if key == "include" else [{key: value} for value in values]
