def require(condition: object, message: str) -> None:
    """Raise the AssertionError that Apex's callers expect, under `python -O` too."""
    if not condition:
        raise AssertionError(message)
