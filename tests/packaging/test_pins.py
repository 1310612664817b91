"""Which build a solver picks, given the real recipes' pins and conda-forge's real PyTorch."""

import json

import pytest

from apex_channel.builder import Builder
from apex_channel.environments import Solver, Unsolvable, with_cuda_driver
from apex_channel.layout import Project
from apex_channel.variants import load_variants
from toy import CHECKOUT


@pytest.fixture(scope="module")
def solve(tmp_path_factory):
    """Solves against an index of the rendered recipes, so that nothing has to be compiled."""
    project, solver = Project(CHECKOUT), Solver()
    builder = Builder(solver)
    records = {}
    for variant in load_variants(project):
        for recipe in builder.render(project.recipes, variant, {}):
            records[
                "{name}-{version}-{string}.conda".format_map(recipe["package"] | recipe["build"])
            ] = {
                **recipe["package"],
                "build": recipe["build"]["string"],
                "build_number": recipe["build"]["number"],
                "depends": recipe["requirements"].get("run", []),
                "constrains": recipe["requirements"].get("run_constraints", []),
            }
    channel = tmp_path_factory.mktemp("channel")
    (channel / "noarch").mkdir()
    (channel / "noarch/repodata.json").write_text(json.dumps({"packages.conda": records}))

    def solve(driver, *specs):
        machine = with_cuda_driver(solver.machine, driver)
        chosen = solver.solve(["apex", "pytorch 2.10.*", *specs], machine, first=[channel])
        return {record.name.normalized: record.build.split("_")[0] for record in chosen}

    return solve


@pytest.mark.parametrize(
    ("driver", "flavour"),
    [(None, "cpu"), ("11.8", "cpu"), ("12.4", "cuda129"), ("12.9", "cuda129")],
)
def test_the_driver_decides_the_flavour(solve, driver, flavour):
    chosen = solve(driver)
    assert chosen["apex"] == chosen["pytorch"] == chosen.get("libapex", "cpu") == flavour


def test_a_cpu_pytorch_gets_the_cpu_build_despite_a_driver(solve):
    assert solve("12.9", "pytorch * cpu*")["apex"] == "cpu"


def test_the_cpu_build_is_refused_beside_a_cuda_pytorch(solve):
    with pytest.raises(Unsolvable):
        solve("12.9", "apex * cpu*", "pytorch * cuda*")
