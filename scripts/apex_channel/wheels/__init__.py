"""Wheels, which hold the files of a toolkit's conda packages, their sdist and their index."""
