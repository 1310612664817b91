"""Plans come from the real builder and solver. Nothing is built."""

import pytest

from apex_channel.channel.only import matching
from apex_channel.channel.variant import Variant
from apex_channel.plan.planner import select
from apex_channel.util.errors import InputError
from apex_channel.util.platforms import ARM
from toy import CPU, GPU

VARIANTS = [
    Variant({"toolkit": toolkit, "pytorch": minor})
    for toolkit in ("cpu", "cuda129")
    for minor in ("2.1", "2.10")
]
VARIANTS += [Variant({**variant.values, "target_platform": ARM}) for variant in VARIANTS[1::2]]


def files(plan):
    return {
        (variant, build["name"]): build["file"]
        for variant, entry in plan.items()
        for build in entry["builds"]
    }


def rebuilt(before, after):
    return {key for key, file in files(after).items() if file not in files(before).values()}


@pytest.mark.parametrize(
    ("patterns", "ids"),
    [
        ([], ["cpu-pytorch2.1", CPU, "cuda129-pytorch2.1", GPU]),
        (["cpu-pytorch2.1"], ["cpu-pytorch2.1"]),
        (["*2.10"], [CPU, GPU]),
        (["cuda129"], ["cuda129-pytorch2.1", GPU]),
        ([GPU, "cuda*", GPU], ["cuda129-pytorch2.1", GPU]),
        (["*-aarch64"], [f"{CPU}-aarch64", f"{GPU}-aarch64"]),
        (["cuda129-aarch64", CPU], [CPU, f"{GPU}-aarch64"]),
    ],
)
def test_only_selects_by_glob(patterns, ids):
    assert [variant.id for variant in select(VARIANTS, patterns)] == ids


def test_on_arm_a_glob_means_arm_unless_it_says_otherwise(monkeypatch):
    monkeypatch.setattr("apex_channel.plan.planner.NATIVE", ARM)
    assert select(VARIANTS, []) == select(VARIANTS, ["*2.10"]) == VARIANTS[4:]
    assert select(VARIANTS, [f"{CPU}-x86_64", f"{CPU}-aarch64"]) == [VARIANTS[1], VARIANTS[4]]


@pytest.mark.parametrize(
    ("glob", "ids"),
    [
        (CPU, {CPU, f"{CPU}-aarch64"}),
        (f"{CPU}-x86_64", {CPU}),
        ("cpu-aarch64", {f"{CPU}-aarch64", "cpu-wheel-aarch64"}),
        ("sdist", {"sdist"}),
    ],
)
def test_in_publishing_a_glob_means_every_platform_unless_it_says_otherwise(glob, ids):
    assert matching([CPU, f"{CPU}-aarch64", GPU, "cpu-wheel-aarch64", "sdist"], [glob]) == ids


@pytest.mark.parametrize(
    ("pattern", "suggestion"),
    [("cpu-pytoch2.10", CPU), ("cuda", "cuda*"), ("2.10", "*2.10*"), ("Auto", "auto")],
)
def test_a_glob_that_matches_nothing_gets_a_suggestion(pattern, suggestion):
    with pytest.raises(InputError) as error:
        select(VARIANTS, [CPU, pattern])
    assert f'"{pattern}" matches no variant. Did you mean "{suggestion}"?' in str(error.value)
    assert GPU in str(error.value)


def test_builds_come_in_dependency_order_and_are_shared(toy):
    plan = toy.plan()
    assert set(plan[CPU]) == {
        *(
            "id",
            "toolkit",
            "pytorch",
            "platform",
            "available",
            "reason",
            "builds",
            "pythons",
            "toolkit_builds",
        )
    }
    assert [build["name"] for build in plan[CPU]["builds"]] == ["glue", "app"]
    assert [build["name"] for build in plan[GPU]["builds"]] == ["glue", "kernel", "app"]
    assert files(plan)[CPU, "glue"] == files(plan)[GPU, "glue"]
    assert plan[CPU]["available"] is plan[GPU]["available"] is True
    assert not toy.output.exists()
    table = toy.run("plan")
    assert all(file.split("/")[1].removesuffix(".conda") in table for file in files(plan).values())


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ("source/kernel/new.c", {(GPU, "kernel"), (GPU, "app")}),
        ("source/app/make.sh", {(CPU, "app"), (GPU, "app")}),
        ("recipes/glue/patch", {(CPU, "glue"), (GPU, "glue"), (CPU, "app"), (GPU, "app")}),
        ("source/app/__pycache__/x.pyc", set()),
        ("README.md", set()),
    ],
)
def test_a_change_renames_the_builds_that_it_reaches(toy, changed, expected):
    before = toy.plan()
    toy.write(changed, "changed")
    assert rebuilt(before, toy.plan()) == expected


def test_one_more_pytorch_shares_the_kernels(toy):
    before = toy.plan()
    toy.edit("variants/cuda129.yaml", "[2.10]", "[2.10, 2.20]")
    new = "cuda129-pytorch2.20"
    assert rebuilt(before, toy.plan()) == {(new, "glue"), (new, "app")}


def test_one_add_on_serves_every_variant_and_is_no_build_of_a_toolkit(toy):
    before = toy.plan()
    toy.add_add_on()
    plan = toy.plan()
    assert rebuilt(before, plan) == {(CPU, "extra"), (GPU, "extra")}
    assert files(plan)[CPU, "extra"] == files(plan)[GPU, "extra"]
    toy.edit("recipes/app/recipe.yaml", "  run:\n", "  run:\n    - zlib >=999\n")
    alone = {name: [b["name"] for b in one["toolkit_builds"]] for name, one in toy.plan().items()}
    assert alone == {CPU: [], GPU: ["kernel"]}


def test_names_do_not_depend_on_where_the_project_lies(toy, tmp_path):
    before = toy.plan()
    moved = toy.root.rename(tmp_path / "moved [here]")
    toy.root.mkdir()
    assert toy.plan("--project", str(moved)) == before


@pytest.mark.parametrize(("driver", "expected"), [("", CPU), ("11.8", CPU), ("12.4", GPU)])
def test_auto_follows_the_driver(toy, driver, expected):
    toy.edit("variants/cpu.yaml", "[2.10]", "[2.9, 2.10]")
    assert list(toy.plan("--only", "auto", CONDA_OVERRIDE_CUDA=driver)) == [expected]


def test_auto_takes_what_a_solver_would_where_build_numbers_differ(toy):
    toy.write(
        "variants/cuda130.yaml", "toolkit: cuda130\npytorch: 2.10\ncuda_compiler_version: 13.0"
    )
    assert list(toy.plan("--only", "auto", CONDA_OVERRIDE_CUDA="13.0")) == ["cuda130-pytorch2.10"]
    number = "  number: ${{ 1 if toolkit == 'cuda129' else 0 }}\n"
    toy.edit("recipes/app/recipe.yaml", "  noarch:", f"{number}  noarch:")
    assert list(toy.plan("--only", "auto", CONDA_OVERRIDE_CUDA="13.0")) == [GPU]


def test_auto_never_picks_rocm(toy):
    toy.write("variants/rocm63.yaml", "toolkit: rocm63\npytorch: 2.11\nrocm_version: 6.3\n")
    toy.edit("recipes/kernel/recipe.yaml", "__cuda >=12", "")
    (toy.root / "variants/cuda129.yaml").unlink()
    assert list(toy.plan("--only", "auto")) == [CPU]


def test_another_builder_gives_other_names_and_needs_its_own_form(toy):
    assert "meta.yaml" in toy.run("plan", "--builder", "boa", status=2)
    for name in ("kernel", "glue", "app"):
        toy.write(f"recipes/{name}/meta.yaml", "")
    default = toy.plan()
    assert rebuilt(default, toy.plan("--builder", "boa")) == set(files(default))


def test_a_variable_that_a_recipe_reads_is_part_of_its_digest(toy):
    toy.edit("recipes/kernel/recipe.yaml", '"1.0"', "\"${{ env.get('RELEASE') }}\"")
    assert "kernel-2-" in files(toy.plan(RELEASE="2"))[GPU, "kernel"]
    assert "kernel-3-" in files(toy.plan(RELEASE="3"))[GPU, "kernel"]


def test_pythons_are_spread_and_uncovered_builds_are_pointed_out(toy):
    toy.edit("recipes/app/recipe.yaml", "  run:\n", "  run:\n    - pytorch ${{ pytorch }}.* cpu*\n")
    toy.edit("variants/cpu.yaml", "[2.10]", "[2.6, 2.7, 2.9]")
    (toy.root / "variants/cuda129.yaml").unlink()
    pythons = {name: entry["pythons"] for name, entry in toy.plan().items()}
    assert len({python for (python,) in pythons.values()}) == 3
    table, _, note = toy.run("plan", "--only", "*2.7").partition("no variant covers")
    assert f" {pythons['cpu-pytorch2.7'][0]} " in table
    assert "cpu-pytorch2.8" in note and GPU in note
    assert "pytorch2.5" not in note and "cpu-pytorch2.9" not in note


def test_a_variant_that_does_not_solve_is_unavailable_with_the_reason(toy):
    toy.edit("recipes/kernel/recipe.yaml", "__cuda >=12", "__cuda >=12, zlib >=999")
    plan = toy.plan()
    assert (plan[CPU]["available"], plan[GPU]["available"]) == (True, False)
    assert "zlib >=999" in plan[GPU]["reason"]
    assert "zlib >=999" in toy.run("plan", "--strict", status=6)
    assert list(toy.plan("--only", "auto", CONDA_OVERRIDE_CUDA="12.9")) == [CPU]


@pytest.mark.parametrize(
    ("recipe", "old", "new", "message"),
    [
        ("kernel", "__cuda >=12", "app", "the recipes require each other"),
        ("glue", "name: glue", "name: paste", 'the package "paste" must be built once'),
        ("glue", "source/glue", "source/gone", 'the source "../../source/gone" does not exist'),
        ("glue", "build:", "biuld:", "the recipes do not render for cpu-pytorch2.10"),
        ("app", "  - script:", "  - python:\n     imports:", "cannot run one of the tests"),
        ("app", "app.txt\n", "app.txt ${{ toolkit }}\n", "cannot run one of the tests"),
        ("glue", "build:", "extra: {audit: {export: []}}\nbuild:", "glue/recipe.yaml: "),
        ("app", "string: $", "string: same # $", "two different builds would both be named"),
    ],
)
def test_a_wrong_recipe_is_bad_input(toy, recipe, old, new, message):
    toy.edit(f"recipes/{recipe}/recipe.yaml", old, new)
    assert message in toy.run("plan", status=2)


def test_builds_of_one_recipe_must_differ_in_their_number(toy):
    toy.write("recipes/glue/variants.yaml", "taste: [sweet, sour]\n")
    toy.edit("recipes/glue/recipe.yaml", "string: ", "string: ${{ taste }}")
    assert "once per variant and build number" in toy.run("plan", status=2)


def test_a_folder_that_is_no_project_is_bad_input(toy):
    assert "is not a project" in toy.run("plan", "--project", "source", status=2)
