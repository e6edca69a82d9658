"""JSON and JSON Lines files, with errors that name the file and line."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from tidar_jax.config.errors import InputError, require


class Row(NamedTuple):
    fields: dict[str, Any]
    place: str  # for messages, such as "prompts.jsonl, line 3"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_json(path: Path) -> Any:
    return _parse(read_text(path), path)


def read_rows(path: Path) -> list[Row]:
    """The objects of a JSON Lines file or a JSON array."""
    text = read_text(path)
    if text.lstrip().startswith("["):
        rows = [Row(item, f"{path}, item {number}") for number, item in enumerate(_parse(text, path), 1)]
    else:
        lines = enumerate(text.split("\n"), 1)  # not splitlines: U+2028 may stand inside a string
        rows = [Row(_parse(line, path, n), f"{path}, line {n}") for n, line in lines if line.strip()]
    require(rows, f"{path} has no rows")
    for row in rows:
        require(isinstance(row.fields, dict), f'{row.place}: expected an object, such as {{"prompt": "..."}}')
    return rows


def _parse(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{path}, line {line}: not valid JSON: {error.msg} (column {error.colno})") from None
