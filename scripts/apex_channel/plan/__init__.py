"""From variant files and recipes to the builds and the tests that a run needs."""
