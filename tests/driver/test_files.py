import pytest

from apex_channel.plan.inputs import hash_inputs, snapshot
from apex_channel.util.errors import InputError
from apex_channel.util.files import replacing

SOURCES = ["../../source/glue"]


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "old")]


def test_a_snapshot_keeps_relative_paths_and_ignores_later_edits(toy, tmp_path):
    recipe = toy.project.recipes / "glue"
    toy.write("source/glue/__pycache__/x.pyc", "")
    (toy.root / "source/glue/.#make.sh").symlink_to("nowhere")
    inputs = hash_inputs(recipe, SOURCES)
    assert set(inputs) == {"recipe.yaml", "../../source/glue/make.sh"}
    copy = snapshot(recipe, inputs, tmp_path / "copy")
    toy.set_build("glue", "edited")
    assert hash_inputs(copy, SOURCES) == inputs


def test_an_edit_between_plan_and_snapshot_is_noticed(toy, tmp_path):
    recipe = toy.project.recipes / "glue"
    inputs = hash_inputs(recipe, SOURCES)
    toy.set_build("glue", "edited")
    with pytest.raises(InputError, match=r"make\.sh changed as the run began"):
        snapshot(recipe, inputs, tmp_path / "copy")
