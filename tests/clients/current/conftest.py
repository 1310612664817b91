import os

import pytest

pytest.register_assert_rewrite("manual")

# Nothing is downloaded or reported.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
