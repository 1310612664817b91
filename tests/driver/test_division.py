"""How a plan is divided among machines. Nothing is built."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apex_channel.channel.variant import Variant
from apex_channel.cli import run
from apex_channel.plan.planner import VariantPlan
from apex_channel.plan.shards import Shard, github_matrices
from apex_channel.util.errors import InputError, UnavailableError
from toy import CPU, GPU


def plans(obstacles):
    return [
        VariantPlan(Variant({"toolkit": "cpu", "pytorch": f"2.{minor}"}), [], obstacle)
        for minor, obstacle in enumerate(obstacles)
    ]


def matrices(toy, *arguments):
    lines = toy.run("plan", "--github-matrix", *arguments).splitlines()
    pairs = (line.split("=", 1) for line in lines)
    return {name: json.loads(matrix)["include"] for name, matrix in pairs}


@given(st.lists(st.sampled_from([None, "no"]), min_size=1), st.integers(1, 12), st.data())
def test_each_plan_is_in_one_shard_whatever_each_finds_available(obstacles, count, data):
    alone = VariantPlan(plans(obstacles)[-1].variant, [], None, is_toolkit_only=True)
    shards = [
        Shard(number, count).plans([*plans(data.draw(st.permutations(obstacles))), alone])
        for number in range(1, count + 1)
    ]
    dealt = sorted(plan.id for shard in shards for plan in shard)
    assert dealt == sorted(plan.id for plan in [*plans(obstacles), alone])
    sizes = [sum(plan is not alone for plan in shard) for shard in shards]
    assert max(sizes) - min(sizes) <= 1


@pytest.mark.parametrize("text", ["0/2", "3/2", "1/0", "1", "1/2/3", "-1/2", "a/b", "", "/4"])
def test_a_wrong_shard_is_refused(text, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(["build-all", f"--shard={text}"])
    assert "such as 2/4" in capsys.readouterr().err


def test_shards_cannot_each_choose_for_their_machine(capsys):
    assert run(["build-all", "--shard", "1/2", "--only", "auto"]) == 2
    assert "give a glob" in capsys.readouterr().err


def test_each_toolkit_and_binding_has_one_job_whose_artifact_goes_to_its_variants(toy):
    toy.edit("variants/cuda129.yaml", "[2.10]", "[2.9, 2.10]")
    toy.add_recipe("repack", "pytorch", "requirements:\n  build: [glue]\n")
    found = matrices(toy)
    artifacts = {job["id"].rpartition("_h")[0]: job["artifact"] for job in found["shared"]}
    assert list(artifacts) == ["glue-1.0-2.10", "glue-1.0-2.9", "kernel-1.0-cuda129"]
    new, old, kernel = artifacts.values()
    assert found["variants"] == [
        {"id": CPU, "artifacts": new, "platform": "linux-64"},
        {"id": "cuda129-pytorch2.9", "artifacts": f"{{{old},{kernel}}}", "platform": "linux-64"},
        {"id": GPU, "artifacts": f"{{{new},{kernel}}}", "platform": "linux-64"},
    ]
    as_json = json.loads(toy.run("plan", "--github-matrix", "--json"))
    assert as_json == {name: {"include": jobs} for name, jobs in found.items()}


def test_a_matrix_that_github_would_reject_is_refused():
    assert len(github_matrices(plans([None] * 256))["variants"]["include"]) == 256
    with pytest.raises(InputError, match="257 jobs"):
        github_matrices(plans([None] * 257))
    with pytest.raises(UnavailableError):
        github_matrices(plans(["no"]))
