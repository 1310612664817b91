import pytest
from hypothesis import settings

from patients import Patient, write
from publishing import bucket, built, driver, in_folder, minio, place, stranger, upload, waits
from toy import Toy

__all__ = [
    "bucket",
    "built",
    "driver",
    "in_folder",
    "minio",
    "place",
    "stranger",
    "upload",
    "waits",
]

settings.register_profile("repeatable", derandomize=True, database=None, deadline=None)
settings.load_profile("repeatable")


@pytest.fixture
def toy(tmp_path):
    return Toy.create(tmp_path / "toy")


@pytest.fixture
def patient(tmp_path):
    patient = Patient.venv(tmp_path)
    write(patient.site / "pip/__init__.py", "")
    return patient
