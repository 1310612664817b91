from __future__ import annotations

import logging

__all__ = ["get_transformer_logger", "set_logging_level"]


def get_transformer_logger(name: str) -> logging.Logger:
    """Return the logger of a module, given its name or that of its file."""
    return logging.getLogger(name.removesuffix(".py"))


def set_logging_level(verbosity: int | str) -> None:
    logging.getLogger("apex").setLevel(verbosity)
