"""Keeping text from acting on the terminal."""

import re

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Control codes, other than tab and line feed, written out as escapes."""
    return _CONTROL_CODES.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
