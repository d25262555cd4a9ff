"""The user's permission for a scenario to run code. No input file can grant it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

# An environment variable, so that child processes inherit the permission.
ALLOW_CODE_VARIABLE = "BUMPLESS_ALLOW_CODE"


def is_code_allowed() -> bool:
    return os.environ.get(ALLOW_CODE_VARIABLE) == "1"


@contextmanager
def allow_code(allowed: bool = True) -> Iterator[None]:
    """Within this context, scenarios may run their FMU, Python simulator or Gymnasium environment.

    Args:
        allowed: If false, the current permission is left unchanged.
    """
    previous_value = os.environ.get(ALLOW_CODE_VARIABLE)
    if allowed:
        os.environ[ALLOW_CODE_VARIABLE] = "1"
    try:
        yield
    finally:
        os.environ.pop(ALLOW_CODE_VARIABLE, None)
        os.environ.update({} if previous_value is None else {ALLOW_CODE_VARIABLE: previous_value})
