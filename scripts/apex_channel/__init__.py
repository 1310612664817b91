"""Builds, tests and publishes a conda channel from variant files and recipes."""

__version__ = "0.1.0"
