"""The error that users can fix, and checks that raise it."""

import importlib.util
import math
from numbers import Real
from typing import Any, get_args


class InputError(ValueError):
    """Bad settings or files. The command line prints the message alone, without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_range(name: str, value: float, low: float, high: float = math.inf) -> None:
    allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
    is_number = isinstance(value, Real) and math.isfinite(value)
    require(is_number and low <= value <= high, f"{name} must be {allowed}, not {value!r}")


def require_positive(name: str, value: float) -> None:
    require(isinstance(value, Real) and 0 < value < math.inf, f"{name} must be above 0, not {value!r}")


def require_choice(name: str, value: object, literal: Any) -> None:
    choices = get_args(literal)
    require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")


def require_grain(purpose: str) -> None:
    require(importlib.util.find_spec("grain"), f"{purpose} needs Python 3.14 and grain, which has no build for 3.15")
