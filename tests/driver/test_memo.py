import json

import pytest

from apex_channel.util.memo import Memo


def test_a_value_outlives_the_process_until_it_is_too_old(tmp_path):
    assert Memo(tmp_path).recall(["key"], lambda: [1]) == [1]
    assert Memo(tmp_path, max_age=3600).recall(["key"], lambda: [2]) == [1]
    always_fresh = Memo(tmp_path, max_age=0)
    assert always_fresh.recall(["key"], lambda: [3]) == [3]
    assert always_fresh.recall(["key"], lambda: [4]) == [3]
    assert Memo(tmp_path).get(["key"]) == [3]


@pytest.mark.parametrize(
    "text", ["", '{"format": 1', "[]", json.dumps({"format": 2, "time": 0, "value": 1})]
)
def test_a_damaged_or_foreign_entry_counts_as_absent(tmp_path, text):
    Memo(tmp_path).put("key", 1)
    next(tmp_path.iterdir()).write_text(text)
    assert Memo(tmp_path).get("key") is None


def test_a_folder_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    assert Memo(tmp_path / "file" / "memo").recall("key", lambda: 1) == 1
