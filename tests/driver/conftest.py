import pytest
from hypothesis import settings

from toy import Toy

settings.register_profile("repeatable", derandomize=True, database=None, deadline=None)
settings.load_profile("repeatable")


@pytest.fixture
def toy(tmp_path):
    return Toy.create(tmp_path / "toy")
