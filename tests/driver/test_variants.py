import codecs
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apex_channel.plan.variant_files import FORMS, load_variants, read_variant_file
from apex_channel.util.errors import InputError
from apex_channel.util.layout import Project
from apex_channel.util.yaml_file import MAX_BYTES
from toy import CHECKOUT

CLEAN = 'toolkit:\n  - cpu\npytorch:\n  - "2.9"\n  - "2.10"\n'
CUDA13 = "toolkit: cuda130\ncuda_compiler_version: 13.0\n"


def read(data: str | bytes):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cpu.yaml")
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return read_variant_file(path, {*FORMS, "cuda_architectures"})


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.replace('"', ""),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.rstrip(),
        f"---\n{CLEAN}...\n",
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        f"# caf\xe9\n{CLEAN}".encode("cp1252"),
        "pytorch: [2.10, 2.9]  # newest first\ntoolkit: cpu\n",
    ],
)
def test_every_way_to_save_a_file_gives_the_same_variants(data):
    assert [variant.id for variant in read(data)] == ["cpu-pytorch2.9", "cpu-pytorch2.10"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("toolkit: cpu\npytoch: 2.10\n", ':2: unknown key "pytoch". Did you mean "pytorch"?'),
        ("toolkit: cpu\nPyTorch: 2.10\n", ':2: unknown key "PyTorch". Did you mean "pytorch"?'),
        (CLEAN + "flavour: x\n", ':6: unknown key "flavour". No recipe uses it'),
        (CLEAN + "pytorch: 2.11\n", ':6: "pytorch" is already set on line 3'),
        ("toolkit: cpu\npytorch:\n\t- 2.10\n", ":3: YAML allows no tab here"),
        ("toolkit: cpu\npytorch:\xa02.10\n", ":2: holds a no-break space"),
        ("toolkit: cpu\npytorch: [2.10\n", ":3: not valid YAML"),
        ("toolkit: cpu\npytorch:\n", ':2: "pytorch" lacks a value'),
        ("toolkit: cpu\npytorch: []\n", ':2: "pytorch" lacks a value'),
        ("toolkit: cpu\npytorch: 2.10.0\n", ':2: "2.10.0" is no value for "pytorch"'),
        ("toolkit: cpu\npytorch: [2,10]\n", ':2: "2" is no value for "pytorch"'),
        ("toolkit: cpu\npytorch: [2.10, '2.10']\n", ':2: "2.10" is listed twice'),
        ("toolkit: ../cpu\npytorch: 2.10\n", ':1: "../cpu" is no value for "toolkit"'),
        ("toolkit: [cpu, cuda129]\npytorch: 2.10\n", ':1: "toolkit" takes one value'),
        ("toolkit: cpu\npytorch: &a [*a, *a]\n", ":2: holds more than the limit of 10,000 values"),
        ("toolkit: cpu\npytorch: [[2.10]]\n", ':2: "pytorch" takes a plain value'),
        (CLEAN + "cuda_compiler_version: 12.9", ':6: the toolkit "cpu" cannot have "cuda_comp'),
        (CUDA13 + "pytorch: 2.10\nrocm_version: 6.3", ':4: the toolkit "cuda130" cannot have'),
        ("toolkit: rocm63\npytorch: 2.8", ':1: the toolkit "rocm63" needs a line like: rocm_v'),
        ("toolkit: rocm7\npytorch: 2.10", ':1: the toolkit "rocm7" needs a line like: rocm_v'),
        ("toolkit: rocm7\npytorch: 2.10\nrocm_version: 6.4", ":3: 6.4 contradicts the toolkit"),
        (CUDA13.replace("13.0", "12.9") + "pytorch: 2.10", ":2: 12.9 contradicts the toolkit"),
        (CUDA13 + "pytorch:\n- 2.10\n- 2.5", ":5: there is no PyTorch 2.5 for CUDA 13"),
        (
            "toolkit: cuda118\ncuda_compiler_version: 12.0\npytorch: [2.7, 2.10]",
            ":3: there is no PyTorch 2.10 for CUDA 11: its support ends with 2.7. Remove 2.10",
        ),
        (
            CUDA13 + "pytorch: 2.10\ncuda_architectures: 60-real;120",
            ":4: nvcc 13.0 cannot compile for 60. Remove it, or use an older toolkit.",
        ),
        (CLEAN + "target_platform: arm64", ':6: "arm64" is no value for "target_platform". Write'),
        (
            "toolkit: rocm7\npytorch: 2.10\nrocm_version: 7.1\ntarget_platform: linux-aarch64",
            ":4: PyTorch has no ROCm build for Arm",
        ),
        ("toolkit: cpu\n", ':1: "pytorch" is missing'),
        ("", ':1: "toolkit" is missing'),
        ("- cpu\n", ':1: expected lines of the form "key: value"'),
        ("toolkit: cpu\n\0", ":2: holds a control character"),
        pytest.param("#" * (MAX_BYTES + 1), ": larger than the limit of 256 KiB", id="huge"),
        pytest.param("- " * 2000, ":1: nested too deeply", id="deep"),
    ],
)
def test_a_mistake_names_its_place_and_cause(text, message):
    with pytest.raises(InputError) as error:
        read(text)
    assert f"cpu.yaml{message}" in str(error.value)


@given(st.sets(st.tuples(st.integers(1, 9), st.integers(0, 200)), min_size=1, max_size=8))
def test_unquoted_versions_stay_what_they_say_and_sort_as_numbers(versions):
    listed = ", ".join(f"{major}.{minor}" for major, minor in versions)
    variants = read(f"toolkit: cpu\npytorch: [{listed}]")
    assert [v.pytorch for v in variants] == [f"{a}.{b}" for a, b in sorted(versions)]
    assert all(read(variant.config()) == [variant] for variant in variants)


@given(st.integers(0, len(CLEAN)), st.text("\t\n\r -:[]{}&*!|>'\"%@#?,.x2", max_size=4))
def test_a_typo_gives_variants_or_an_error_with_a_place(position, typo):
    try:
        variants = read(CLEAN[:position] + typo + CLEAN[position:])
    except InputError as error:
        assert "cpu.yaml:" in str(error)
    else:
        assert variants


def test_an_alias_bomb_is_refused_unexpanded():
    levels = [f"k{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(30)]
    with pytest.raises(InputError, match=r"cpu\.yaml:\d+: holds more than the limit"):
        read("\n".join(["k0: &a0 [x]", *levels]))


def test_builders_are_given_block_lists_of_quoted_text():
    (variant,) = read("\ufeff{toolkit: cpu, pytorch: [2.10]}\r\n")
    assert variant.config() == 'toolkit:\n  - "cpu"\npytorch:\n  - "2.10"\n'


def test_the_toolkits_name_breaks_a_tie_between_compilers():
    older, newer = (
        read(f"toolkit: {toolkit}\ncuda_compiler_version: 12.0\npytorch: {minor}")[0]
        for toolkit, minor in [("cuda118", "2.6"), ("cuda120", "2.5")]
    )
    assert older.rank < newer.rank


def test_a_key_is_known_once_a_recipe_uses_it(toy):
    toy.edit("variants/cpu.yaml", "toolkit:", "blas: [mkl]\ntoolkit:")
    with pytest.raises(InputError, match='unknown key "blas"'):
        load_variants(toy.project)
    toy.edit("recipes/glue/recipe.yaml", "mkdir -p", "BLAS=${{ blas }} mkdir -p")
    assert load_variants(toy.project)[0].values["blas"] == "mkl"


def test_two_files_cannot_describe_one_toolkit(toy):
    toy.write("variants/other.yml", "toolkit: cpu\npytorch: 2.9\n")
    with pytest.raises(InputError, match=r"other\.yml: .* already described by .*cpu\.yaml"):
        load_variants(toy.project)


def test_editor_backups_are_not_variant_files(toy):
    for name in ("cpu.yaml~", "._cpu.yaml", "notes.txt"):
        toy.write(f"variants/{name}", "\0")
    assert len(load_variants(toy.project)) == 2


def test_the_projects_own_files_load():
    ids = {variant.id for variant in load_variants(Project(CHECKOUT))}
    assert {"cpu-pytorch2.10", "cuda129-pytorch2.10"} <= ids
