"""The tests of the folder above, on today's transformers."""

import runpy
import sys
from pathlib import Path

ABOVE = Path(__file__).parents[1]
# It comes last, since both folders have modules of the same names.
sys.path.append(str(ABOVE))
_shared = runpy.run_path(str(ABOVE / "test_patch.py"))
globals().update({name: test for name, test in _shared.items() if name.startswith("test_")})
