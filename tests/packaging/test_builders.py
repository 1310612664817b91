"""The three builders, and the two forms of each recipe."""

import json
import os
import re
import shutil
import time
from pathlib import Path

import pytest
import tomllib

from apex_channel.build.builders import LAUNCHER
from apex_channel.net.solver import Solver
from apex_channel.net.tools import BUILDERS, VERSIONS, Tools
from apex_channel.plan.renders import Renderer
from apex_channel.plan.variant_files import load_variants
from apex_channel.util.layout import Project
from apex_channel.util.memo import Memo
from building import canonical, installed, published, real_project, toy_in_both_forms
from loopback import serve_folder, write_channel
from toy import CHECKOUT, CPU, GPU


@pytest.fixture(scope="module")
def tiny_mirror(tmp_path_factory):
    """The variables of a user whose conda-forge has an index that loads at once."""
    folder = tmp_path_factory.mktemp("mirror")
    write_channel(folder / "conda-forge")
    with serve_folder(folder) as server:
        yield {
            "CONDA_CHANNEL_ALIAS": f"http://{server.address}",
            "RATTLER_CACHE_DIR": str(folder / "cache"),
        }


@pytest.fixture(scope="module")
def toys(tmp_path_factory, tiny_mirror):
    """The toy project, built by each builder."""
    toys = {}
    for builder in BUILDERS:
        installed(builder)
        toys[builder] = toy_in_both_forms(tmp_path_factory.mktemp(builder))
        toys[builder].run("build-all", "--builder", builder, **tiny_mirror)
    return toys


def meaning(specs):
    """conda-build leaves out a bare "python" beside "python >=3.9", and rattler-build does not."""
    specs = {re.sub(r"_?h[0-9a-f]{8}", "", canonical(spec)) for spec in specs}
    return specs - {spec.split()[0] for spec in specs if " " in spec}


def essence(files):
    """What the builders must agree on. Digests differ, since the builder's name is in them."""
    index = json.loads(files["info/index.json"])
    return {
        **{key: index.get(key) for key in ("name", "version", "build_number", "subdir", "noarch")},
        **{key: meaning(index.get(key, [])) for key in ("depends", "constrains")},
        "files": sorted(entry["_path"] for entry in json.loads(files["info/paths.json"])["paths"]),
        "licenses": sorted(name for name in files if name.startswith("info/licenses/")),
    }


def assert_alike(found, expected):
    assert found.keys() == expected.keys()
    differences = [
        f"{name}: {key} is {found[name][key]}, but recipe.yaml gives {value}"
        for name, facts in expected.items()
        for key, value in facts.items()
        if found[name][key] != value
    ]
    assert not differences, "\n".join(differences)


def essences(project):
    return {key: essence(files) for key, files in published(project).items()}


@pytest.mark.parametrize("builder", BUILDERS)
def test_each_builder_builds_variant_files_as_people_type_them(toys, builder):
    assert toys[builder].results() == {CPU: "published", GPU: "published"}
    packages = published(toys[builder])
    assert packages["glue", "2.10"]["share/glue.txt"] == b"glue for 2.10\n"
    assert packages["kernel", "cuda129"]["share/kernel.txt"] == b"kernel for cuda129\n"
    for files in packages.values():
        # Only conda-build writes a rendered meta.yaml, and only rattler-build the other.
        assert ("info/recipe/meta.yaml.template" in files) == (builder != "rattler-build")
        assert ("info/recipe/rendered_recipe.yaml" in files) == (builder == "rattler-build")
        assert abs(json.loads(files["info/index.json"])["timestamp"] / 1000 - time.time()) < 3600


@pytest.mark.parametrize("builder", BUILDERS[1:])
def test_verify_runs_the_tests_that_meta_yaml_ships(toys, tiny_mirror, builder):
    toy = toys[builder]
    toy.run("verify", "--channel", "output/apex-channel", "--only", CPU, **tiny_mirror)
    assert "mirrored\nglue for 2.10\n" in (toy.output / f"logs/verify-{CPU}.log").read_text()


@pytest.mark.parametrize("builder", BUILDERS[1:])
def test_both_forms_of_the_toy_give_the_same_packages(toys, builder):
    expected = essences(toys["rattler-build"])
    assert len(expected) == 4
    assert_alike(essences(toys[builder]), expected)


@pytest.mark.parametrize("builder", ["conda-build", pytest.param("boa", marks=pytest.mark.slow)])
def test_a_failing_script_is_shown_and_nothing_is_published(tmp_path, tiny_mirror, builder):
    installed(builder)
    toy = toy_in_both_forms(tmp_path)
    toy.set_build("glue", 'echo "error: failed with $CPU_COUNT jobs and [${CFLAGS:-}]" >&2; exit 1')
    arguments = ["build-all", "--builder", builder, "--only", CPU, "--jobs", "1"]
    assert "error: failed with 1 jobs and []" in toy.run(
        *arguments, status=3, CFLAGS="-O0", **tiny_mirror
    )
    assert not published(toy)


def test_a_recipe_without_meta_yaml_is_refused_before_any_build(tmp_path, tiny_mirror):
    toy = toy_in_both_forms(tmp_path)
    (toy.root / "recipes/app/meta.yaml").unlink()
    error = toy.run("build-all", "--builder", "boa", status=2, **tiny_mirror)
    assert "recipes/app/meta.yaml is missing" in error
    assert not list(toy.root.rglob("*.conda"))


def test_the_fetched_rattler_build_is_that_of_the_pixi_environment():
    manifest = tomllib.loads((CHECKOUT / "pixi.toml").read_text())
    assert manifest["dependencies"]["rattler-build"] == f"{VERSIONS['rattler-build']}.*"


def test_both_forms_of_each_real_recipe_use_ccache_or_neither_does():
    for recipe in Project(CHECKOUT).recipe_files():
        meta = recipe.with_name("meta.yaml")
        assert ("CCACHE_DIR" in meta.read_text()) == ("CCACHE_DIR" in recipe.read_text()), meta


def facts_of_recipe_yaml(recipe):
    build, requirements = recipe["build"], recipe.get("requirements", {})
    script = build.get("script", "build.sh")
    script = script if isinstance(script, dict) else {"file": script}
    assert script["file"] == "build.sh"  # conda-build runs the file of that name.
    tests = recipe.get("tests", [])
    commands = [[t["script"]] if isinstance(t["script"], str) else t["script"] for t in tests]
    return {
        "package": recipe["package"],
        "identity": [build["string"], build["number"], build.get("noarch")],
        "sources": [(s["path"], s.get("target_directory")) for s in recipe.get("source", [])],
        "variables": script.get("env", {}),
        **{kind: specs(requirements, kind) for kind in ("build", "host", "run")},
        "constraints": specs(requirements, "run_constraints"),
        "ignored exports": requirements.get("ignore_run_exports", {}).get("by_name", []),
        "allowed libraries": build.get("dynamic_linking", {}).get("missing_dso_allowlist", []),
        "test requirements": {s for t in tests for s in specs(t.get("requirements", {}), "run")},
        "test commands": [line for lines in commands for line in lines],
        "about": [recipe.get("about", {}).get(key) for key in ("summary", "license")],
    }


def facts_of_meta_yaml(meta):
    build, requirements, test = meta["build"], meta.get("requirements") or {}, meta.get("test", {})
    assert "script" not in build
    variables = [entry.partition("=") for entry in build.get("script_env", [])]
    return {
        "package": meta["package"],
        "identity": [build["string"], int(build["number"]), build.get("noarch")],
        "sources": [(s["path"], s.get("folder")) for s in meta.get("source", [])],
        "variables": {name: value for name, _, value in variables if value},
        **{kind: specs(requirements, kind) for kind in ("build", "host", "run")},
        "constraints": specs(requirements, "run_constrained"),
        "ignored exports": build.get("ignore_run_exports", []),
        "allowed libraries": build.get("missing_dso_whitelist") or [],
        "test requirements": specs(test, "requires"),
        "test commands": test.get("commands", []),
        "about": [meta.get("about", {}).get(key) for key in ("summary", "license")],
    }


def by_name(recipes):
    return {(facts["package"]["name"], facts["identity"][1]): facts for facts in recipes}


def specs(section, key):
    return {canonical(spec) for spec in section.get(key) or []}


@pytest.mark.parametrize(
    "variant_id",
    [CPU, GPU, "rocm63-pytorch2.8"]
    + [
        pytest.param(one, marks=pytest.mark.slow) for one in ("rocm7-pytorch2.10", f"{GPU}-aarch64")
    ],
)
@pytest.mark.parametrize("builder", ["conda-build", pytest.param("boa", marks=pytest.mark.slow)])
def test_both_forms_of_each_real_recipe_render_alike(run, tmp_path, builder, variant_id):
    recipes = tmp_path / "recipes"
    project = real_project(tmp_path)
    shutil.copytree(CHECKOUT / "examples", recipes, dirs_exist_ok=True)
    variant = next(v for v in load_variants(Project(project.root)) if v.id == variant_id)
    names = [path.parent.name for path in recipes.glob("*/recipe.yaml")]
    digests = {"DIGEST_" + n.upper().replace("-", "_"): f"{i:08x}" for i, n in enumerate(names)}
    renderer = Renderer(project.project, Tools(Solver()), Memo())
    expected = [facts_of_recipe_yaml(recipe) for recipe in renderer.render(variant, digests)]

    config, result = tmp_path / "variant.yaml", tmp_path / "rendered.json"
    config.write_text(f"{variant.config()}target_platform:\n  - {variant.platform}\n")
    launch = [installed(builder) / "bin/python", "-I", LAUNCHER, tmp_path / "cache"]
    script = Path(__file__).with_name("render_meta.py")
    run(*launch, script, recipes, config, result, env={"PATH": os.environ["PATH"], **digests})
    found = [facts_of_meta_yaml(meta) for meta in json.loads(result.read_text())]

    assert len(expected) >= 3
    assert_alike(by_name(found), by_name(expected))


@pytest.mark.slow
def test_each_builder_makes_the_same_cpu_and_cuda_variants_and_they_pass(tmp_path):
    ccache = os.environ.get("CCACHE_DIR") or str(tmp_path / "ccache")
    built = {}
    for builder in BUILDERS:
        project = real_project(tmp_path / builder)
        only = ["--only", CPU, "--only", GPU]
        project.run("build-all", "--builder", builder, *only, CCACHE_DIR=ccache)
        assert project.results() == {CPU: "published", GPU: "published"}
        built[builder] = essences(project)
    assert len(built["rattler-build"]) == 10
    for builder in BUILDERS[1:]:
        assert_alike(built[builder], built["rattler-build"])
