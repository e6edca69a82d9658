"""The error that users can fix, and checks that raise it."""

import math
from typing import Any, get_args


class InputError(ValueError):
    """Bad settings or files. The command line prints the message alone, without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_range(name: str, value: float, low: float, high: float = math.inf) -> None:
    allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
    require(math.isfinite(value) and low <= value <= high, f"{name} must be {allowed}, not {value}")


def require_positive(name: str, value: float) -> None:
    require(0 < value < math.inf, f"{name} must be above 0, not {value}")


def require_choice(name: str, value: object, literal: Any) -> None:
    choices = get_args(literal)
    require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")
