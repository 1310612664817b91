"""A user's own recipe, dropped into recipes/, is built over the same variants."""

import json
import shutil

import pytest

from building import published, real_project
from toy import CHECKOUT, CPU, GPU

EXAMPLE = CHECKOUT / "examples" / "saxpy"


@pytest.fixture
def project(tmp_path):
    project = real_project(tmp_path / "project")
    shutil.copytree(EXAMPLE, project.root / "recipes" / "saxpy")
    return project


def test_the_example_is_planned_for_each_variant_that_it_does_not_skip(project):
    plan = project.plan("--only", CPU, "--only", GPU)
    assert "saxpy-1.0-cpu_pytorch210_h" in json.dumps(plan[CPU])
    assert "saxpy-1.0-cuda129_pytorch210_h" in json.dumps(plan[GPU])
    assert plan[CPU]["available"] and plan[GPU]["available"]


def test_the_manual_shows_the_recipe_as_it_is():
    assert (EXAMPLE / "recipe.yaml").read_text() in (
        CHECKOUT / "docs/channel/variants.md"
    ).read_text()


@pytest.mark.slow
def test_the_example_alone_is_compiled_by_nvcc_audited_and_tested(project):
    for recipe in (project.root / "recipes").iterdir():
        if recipe.name != "saxpy":
            shutil.rmtree(recipe)
    for file in project.root.glob("variants/rocm*.yaml"):
        file.unlink()
    project.run("build-all", "--only", CPU, "--only", GPU)
    assert project.results() == {CPU: "published", GPU: "published"}
    libraries = {tag: files["lib/libsaxpy.so"] for (_, tag), files in published(project).items()}
    assert b".nv_fatbin" in libraries["cuda129_pytorch210_200"]
    assert b".nv_fatbin" not in libraries["cpu_pytorch210_0"]
    for variant in (CPU, GPU):
        assert "saxpy is right on cpu" in (project.output / f"logs/{variant}.log").read_text()
