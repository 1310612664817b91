"""Turns the recipes into the builds of one variant, in dependency order.

A build's digest covers its rendered recipe, its input files, and the digests of the builds
that it pins or compiles against. Variants that agree on all of those share the build.
Recipes read digests from the environment, so they are rendered with a placeholder for each,
which is replaced once that digest is known.

A recipe with a variant config of its own makes alternatives: builds that share a digest and
differ in their number, for the solver to choose among. They are published together.
"""

import graphlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from apex_channel.channel.packages import NOARCH, spec_name
from apex_channel.channel.variant import Variant
from apex_channel.net.tools import RATTLER_BUILD
from apex_channel.plan.inputs import Inputs
from apex_channel.plan.promises import read_promises
from apex_channel.plan.renders import Renderer
from apex_channel.util.errors import InputError
from apex_channel.util.files import display
from apex_channel.util.memo import fingerprint
from apex_channel.util.platforms import X86

DIGEST_LENGTH = 8


@dataclass(frozen=True)
class RecipeTest:
    script: str
    requirements: list[str]


@dataclass(frozen=True)
class Build:
    name: str
    version: str
    string: str
    subdir: str
    digest: str
    recipe: Path
    inputs: Inputs
    variant: Variant  # Any one of the variants that share this build.
    environment: dict[str, str]
    requirements: dict[str, list[str]]  # The match specs under "build", "host" and "run".
    needs: list["Build"]  # The builds that those name, directly or not, dependencies first.
    tests: list[RecipeTest]
    promises: dict[str, Any]  # What the recipe states under "extra: audit".
    number: int = 0  # Solvers prefer the higher.

    @property
    def id(self) -> str:
        return f"{self.name}-{self.version}-{self.string}"

    @property
    def file(self) -> str:
        """The package's path within a channel."""
        return f"{self.subdir}/{self.id}.conda"

    @property
    def spec(self) -> str:
        return f"{self.name} =={self.version} {self.string}"

    def alone(self) -> "Build":
        """The same build, less the needs that only running it takes."""
        names = {spec_name(spec) for kind in ("build", "host") for spec in self.requirements[kind]}
        ids = {one.id for need in self.needs if need.name in names for one in [need, *need.needs]}
        return replace(self, needs=[need for need in self.needs if need.id in ids])


def digest_variable(name: str) -> str:
    return "DIGEST_" + re.sub(r"\W", "_", name).upper()


def installed(builds: list[Build]) -> list[Build]:
    """The builds of a variant, less those that only serve to build another.

    Of alternatives, it has the one that a solver prefers.
    """
    needed = {need.name for build in builds for need in build.needs}
    names = {build.name for build in builds if build.name not in needed or build.tests}
    for build in reversed(builds):
        if build.name in names:
            names.update(map(spec_name, build.requirements["run"]))
    return list({build.name: build for build in builds if build.name in names}.values())


def builds_of(variant: Variant, renderer: Renderer) -> list[Build]:
    project = renderer.project
    folders = {path.parent.name: path.parent for path in project.recipe_files()}
    placeholders = {digest_variable(name): _placeholder(name) for name in folders}
    rendered: dict[str, list[Any]] = {}
    for recipe in sorted(renderer.render(variant, placeholders), key=_number):
        name = recipe["package"]["name"]
        if name not in folders or _number(recipe) in map(_number, rendered.get(name, [])):
            raise InputError(
                f'the package "{name}" must be built once per variant and build number, by '
                f"{display(project.recipes / name / 'recipe.yaml')}. Give each package a folder "
                "of its name, and keep variant keys in the variant files."
            )
        rendered.setdefault(name, []).append(recipe)
    if not rendered:
        raise InputError(f"every recipe skips {variant.id}. Remove the variant, or add a recipe.")

    graph = {
        name: sorted(_required(recipes, "build", "host", "run") & rendered.keys() - {name})
        for name, recipes in sorted(rendered.items())
    }
    try:
        order = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise InputError(f"the recipes require each other: {cycle}. Remove one link.") from error

    builds: list[Build] = []
    for name in order:
        direct = [build for build in builds if build.name in graph[name]]
        needed = {*graph[name], *(need.name for build in direct for need in build.needs)}
        needs = [build for build in builds if build.name in needed]
        builds += _make_builds(rendered[name], folders[name], variant, needs, renderer)
    return builds


def _make_builds(
    recipes: list[Any], folder: Path, variant: Variant, needs: list[Build], renderer: Renderer
) -> Iterator[Build]:
    name = folder.name
    sources = [s["path"] for recipe in recipes for s in recipe.get("source", []) if "path" in s]
    inputs = renderer.inputs(folder, sources)
    texts = [json.dumps(recipe, sort_keys=True) for recipe in recipes]
    for need in needs:
        texts = [text.replace(_placeholder(need.name), need.digest) for text in texts]
    compiled_against = _required(recipes, "build", "host")
    content = [*texts, inputs, [need.digest for need in needs if need.name in compiled_against]]
    subdir = NOARCH if recipes[0]["build"].get("noarch") else variant.platform
    content += [] if subdir in (NOARCH, X86) else [subdir]
    builder = renderer.builder
    digest = _digest(content if builder == RATTLER_BUILD else [*content, builder])
    digests = {need.name: need.digest for need in needs} | {name: digest}
    for text in texts:
        recipe = json.loads(text.replace(_placeholder(name), digest))
        yield Build(
            name=name,
            version=recipe["package"]["version"],
            string=recipe["build"]["string"],
            subdir=subdir,
            digest=digest,
            recipe=folder,
            inputs=renderer.loaded(folder) | inputs,
            variant=variant,
            environment={digest_variable(name): digest for name, digest in digests.items()},
            requirements={kind: _specs(recipe, kind) for kind in ("build", "host", "run")},
            needs=needs,
            tests=[_read_test(test, folder) for test in recipe.get("tests", [])],
            promises=_read_promises(recipe, folder),
            number=_number(recipe),
        )


def _number(recipe: Any) -> int:
    return recipe["build"].get("number", 0)


def _read_promises(recipe: Any, folder: Path) -> dict[str, Any]:
    promises = (recipe.get("extra") or {}).get("audit") or {}
    try:
        read_promises(promises)
    except InputError as error:
        raise InputError(f"{display(folder / 'recipe.yaml')}: {error}") from error
    return promises


def _read_test(test: Any, folder: Path) -> RecipeTest:
    script = test.get("script")
    if isinstance(script, str):
        script = [script]
    # The builder leaves the expressions in a script unrendered.
    is_plain = isinstance(script, list) and not any("${{" in line for line in script)
    if not is_plain or test.get("files") or _specs(test, "build"):
        raise InputError(
            f"{display(folder / 'recipe.yaml')}: the driver cannot run one of the tests. Write "
            'each as a "script" of plain commands, with no ${{ }} and no "files", and list what '
            'it needs under "requirements: run".'
        )
    return RecipeTest("\n".join(script), _specs(test, "run"))


def _specs(section: Any, kind: str) -> list[str]:
    # pin_compatible() renders as a table. It repeats a host requirement, and only the builder
    # can resolve it.
    return [spec for spec in section.get("requirements", {}).get(kind, []) if isinstance(spec, str)]


def _required(recipes: list[Any], *kinds: str) -> set[str]:
    return {spec_name(spec) for one in recipes for kind in kinds for spec in _specs(one, kind)}


def _placeholder(name: str) -> str:
    return "z" + _digest(name) + "z"


def _digest(value: object) -> str:
    return fingerprint(value)[:DIGEST_LENGTH]
