import shutil

import pytest

from apex_channel.util.errors import InputError
from apex_channel.util.layout import Project
from generate import CATALOG, PAGE, generate
from toy import CHECKOUT, Toy


def test_the_generated_files_are_current():
    for path, text in generate(Project(CHECKOUT)).items():
        assert path.read_text("utf-8") == text, "Run `scripts/pixi run reference`."


def test_a_new_toolkit_reaches_both(tmp_path):
    toy = Toy.create(tmp_path)
    toy.write(PAGE, "A page.\n")
    with pytest.raises(InputError, match="no place for the table"):
        generate(toy.project)
    shutil.copy(CHECKOUT / PAGE, tmp_path / PAGE)
    toy.write(
        "variants/cuda132.yaml",
        "toolkit: cuda132\npytorch: [2.12, 2.13, 2.15]\ncuda_compiler_version: 13.2\n",
    )
    texts = generate(toy.project)
    assert "| `cuda132` | none | CUDA 13.0 (release 580) |" in texts[tmp_path / PAGE]
    assert '"toolkit_version": "13.2"' in texts[tmp_path / CATALOG]
    assert "| `rocm63` |" not in texts[tmp_path / PAGE]
    # A new PyTorch must not change the doctor's list, which would rebuild every apex.
    file = tmp_path / "variants/cuda132.yaml"
    file.write_text(file.read_text().replace("2.15]", "2.15, 2.17]"))
    assert generate(toy.project) == texts
