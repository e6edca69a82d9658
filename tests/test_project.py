"""The package's structure and its docs."""

import dataclasses
import re
from pathlib import Path

import pytest

from tidar_jax.config.decoding import GenerationConfig

ROOT = Path(__file__).parents[1]
ROOMS = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)


def test_imports_run_down_the_architecture_table():
    paths = [path for path in (ROOT / "tidar_jax").rglob("*.py") if path != ROOT / "tidar_jax/__init__.py"]
    for path in paths:
        room = Path(path.relative_to(ROOT).parts[1]).stem
        imported = set(re.findall(r"(?:from|import) tidar_jax\.(\w+)", path.read_text()))
        assert imported <= set(ROOMS[ROOMS.index(room) :]), path


def test_every_option_is_documented():
    page = (ROOT / "docs/decoding.md").read_text()
    assert [option.name for option in dataclasses.fields(GenerationConfig) if f"`--{option.name}`" not in page] == []


@pytest.mark.slow
def test_the_python_snippets_run():
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", (ROOT / "docs/decoding.md").read_text(), re.DOTALL):
        exec(snippet, names)
    plain = names["model"].generate("Why is the sky blue?", max_new_tokens=64, method="ar")
    assert names["result"].token_ids == plain.token_ids
    assert names["state"].output(0)
