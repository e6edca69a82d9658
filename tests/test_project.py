"""The package's structure and its docs."""

import ast
import dataclasses
import graphlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import configuration_page
import pytest
import yaml

import tidar_jax
from tidar_jax.cli.main import main
from tidar_jax.config.decoding import GenerationConfig
from tidar_jax.config.parsing import Parser, train_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ROOMS = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)


def test_imports_run_down_the_architecture_table():
    paths = [path for path in (ROOT / "tidar_jax").rglob("*.py") if path != ROOT / "tidar_jax/__init__.py"]
    for path in paths:
        room = Path(path.relative_to(ROOT).parts[1]).stem
        imported = set(re.findall(r"(?:from|import) tidar_jax\.(\w+)", path.read_text()))
        assert imported <= set(ROOMS[ROOMS.index(room) :]), path


def imports_of(path):
    """Of the package's modules, wherever in the file."""
    nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    names = [name for node in nodes for name in (node.module, *(f"{node.module}.{each.name}" for each in node.names))]
    return {file for name in names if (file := ROOT / f"{name.replace('.', '/')}.py").exists()}


def test_no_modules_import_each_other():
    graph = {path: imports_of(path) for path in (ROOT / "tidar_jax").rglob("*.py")}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # which raises on a cycle
    assert order.index(ROOT / "tidar_jax/decoding/step.py") < order.index(ROOT / "tidar_jax/api.py")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("custom_drafter", marks=pytest.mark.slow),
        pytest.param("custom_loss", marks=pytest.mark.exhaustive),
        pytest.param("grpo", marks=pytest.mark.exhaustive),
    ],
)
def test_an_example_is_short_uses_only_public_names_and_passes_its_own_checks(name, tmp_path):
    example = ROOT / "examples" / f"{name}.py"
    source = example.read_text()
    assert (
        len(source.splitlines()) < 150 and "assert " in source and not re.search(r"\._[a-z]|from tidar_jax\.", source)
    )
    assert set(re.findall(r"tidar_jax\.(\w+)", source)) <= set(tidar_jax.__all__)
    environment = {name: value for name, value in os.environ.items() if name != "JAX_DISABLE_MOST_OPTIMIZATIONS"}
    subprocess.run([sys.executable, example], cwd=tmp_path, env=environment, check=True)


_GLOBAL_STATE = """
import gc, logging, os, signal, sys, warnings
import flax, grain, jax, matplotlib, optax, tokenizers  # which change some themselves
from orbax.checkpoint import v1

def state():
    hooks = sys.unraisablehook, sys.excepthook, *map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))
    loggers = [(list(each.filters), list(each.handlers), each.level) for each in map(logging.getLogger, ("", "absl"))]
    return dict(jax.config.values), dict(os.environ), hooks, loggers, gc.get_threshold(), list(warnings.filters)

before = state()
import tidar_jax
tidar_jax.load(sys.argv[1]).generate("a", max_new_tokens=2)
assert state() == before
data = {"files": [sys.argv[2]], "sequence_length": 16}
run = tidar_jax.train({"model": sys.argv[1], "data": data, "drafter": {"head_width": 0}, "steps": 1})
tidar_jax.export(run, "export")
assert state() == before
jax.jit(lambda of_the_user: of_the_user + 1)(1)
"""


@pytest.mark.slow
def test_importing_and_calling_the_package_leave_global_state_alone(folder, tmp_path):
    (tmp_path / "text.txt").write_text("abc")
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", _GLOBAL_STATE, folder, "text.txt"], cwd=tmp_path, env=environment, check=True)
    kept = [path.name for path in tmp_path.glob("**/compiled/*")]
    assert any("advance" in name for name in kept) and not any("lambda" in name for name in kept)


def test_every_option_is_documented():
    page = (ROOT / "docs/decoding.md").read_text()
    assert [option.name for option in dataclasses.fields(GenerationConfig) if f"`--{option.name}`" not in page] == []


def test_the_configuration_page_is_current():
    assert configuration_page.PAGE.read_text() == configuration_page.current()


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            path = page.parent / target if target else page
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            assert path.exists(), (page, target)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                anchor
            )


def test_the_source_files_that_the_docs_name_exist():
    names = {name for page in PAGES for name in re.findall(r"[`\"]((?:\w+/)+\w+\.py)", page.read_text())}
    assert len(names) > 20
    assert [name for name in names if not ((ROOT / name).exists() or (ROOT / "tidar_jax" / name).exists())] == []


def blocks(language, pages=PAGES):
    return [block for page in pages for block in re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.mark.parametrize("block", blocks("yaml"))
def test_the_yaml_snippets_parse(block):
    train_config({"model": "m", "data": {"files": ["f"]}} | yaml.safe_load(block))


def test_every_command_in_the_docs_has_real_flags(monkeypatch):
    def parse_and_stop(*arguments):
        parse(*arguments)
        raise KeyboardInterrupt

    parse = Parser.parse_args
    monkeypatch.setattr(Parser, "parse_args", parse_and_stop)
    monkeypatch.chdir(ROOT)
    commands = re.findall(
        r"(?:tidar|python) (\w+)(?:\.py)? (--.*?)(?: \[--| #|\n)", "".join(blocks("sh")).replace("\\\n", "")
    )
    assert len(commands) > 15
    for name, flags in commands:
        assert main([name, *shlex.split(flags)]) == 130, flags


@pytest.mark.slow
def test_the_python_snippets_run():
    names = {}
    for snippet in blocks("python"):
        exec(snippet, names)
    plain = names["model"].generate("Why is the sky blue?", max_new_tokens=64, method="ar")
    assert names["result"].token_ids == plain.token_ids
    assert names["state"].output(0) and len(names["chat"].messages) == 5
