"""The tests that ship with apex. Run them with `python -m pytest --pyargs apex.tests`."""
