"""The kinds of failure and their exit codes. A message names a cause and a remedy."""

import difflib
from argparse import ArgumentTypeError
from collections.abc import Iterable


class DriverError(Exception):
    exit_code = 1


class InputError(DriverError, ArgumentTypeError):
    """An option, a variant file, a recipe or a configuration file is wrong."""

    exit_code = 2


class BuildError(DriverError):
    exit_code = 3


class SuiteError(DriverError):
    """A variant could not be installed, or its tests failed."""

    exit_code = 4


class PublishError(DriverError):
    exit_code = 5


class UnavailableError(DriverError):
    """The network, the disk or the channels cannot provide what is needed."""

    exit_code = 6


class AuditError(DriverError):
    """A package's files break what its recipe declares or promises."""

    exit_code = 7


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or "" if no choice is close."""
    close = difflib.get_close_matches(word.lower(), sorted(choices), n=1)
    return f' Did you mean "{close[0]}"?' if close else ""
