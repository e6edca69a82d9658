"""The notebooks, run twice in one kernel at a small size. Needs the extra `notebooks`."""

import json
import subprocess
import sys
import types
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
NAMES = ["1_decode", "2_how_it_works", "3_train"]


def outputs_of(name, home, then=lambda sources: [], **parameters):
    """The text and the count of pictures from the second run, and from the cells that `then` gives."""
    import nbclient
    import nbformat

    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    cell.source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    notebook.cells = list(map(nbformat.v4.new_code_cell, [*sources, *sources, *then(sources)]))
    nbclient.execute(notebook, cwd=str(home))
    outputs = [output for cell in notebook.cells[len(sources) :] for output in cell.outputs]
    pictures = sum("image/png" in output.get("data", {}) for output in outputs)
    return "".join(output.get("text") or output.get("data", {}).get("text/html", "") for output in outputs), pictures


_CLICKS = """
button.click()
box.value = ""
button.click()
print(verdict.value)
time.sleep(0.5)
button.click()
print(verdict.value, button.disabled, [pane.value for pane in panes.values()])
"""


@pytest.mark.slow
def test_decoding(tmp_path):
    text, _ = outputs_of("1_decode", tmp_path, lambda _: [_CLICKS], NEW_TOKENS=12)
    assert 'title="pass 2"' in text and "stopped at max_new_tokens" in text
    assert "with the same text" in text  # so the second click was dropped
    assert "the prompt is empty. False ['', '']" in text


@pytest.mark.slow
def test_how_it_works(tmp_path):
    again = "print(f'({len(passes) + 1} lines, {sum(len(kept) for _, kept in passes)} tokens)')"
    text, pictures = outputs_of("2_how_it_works", tmp_path, lambda sources: [sources[-1], again], NEW_TOKENS=8)
    assert f"({text.count('<tr>')} lines, 8 tokens)" in text and "␣" in text and pictures == 4


_OTHER_PROMPTS_AND_AN_INTERRUPT = """
def interrupt(config):
    raise KeyboardInterrupt
prompts, tidar_jax.train = prompts[1:], interrupt
"""


@pytest.mark.slow
def test_training(tmp_path, folder):
    def then(sources):
        return [_OTHER_PROMPTS_AND_AN_INTERRUPT, *sources[-3:], "print(len(records), 'records')"]

    text, pictures = outputs_of("3_train", tmp_path, then, MODEL=str(folder), STEPS=5, RESPONSE_TOKENS=8)
    assert pictures == 2 and text.count("tokens a pass") == 1
    assert "Interrupted" in text and "nothing to export" in text and "0 records" in text
    assert len(list(tmp_path.glob("runs/notebook/*_export/drafter.safetensors"))) == 1


def code_cells(name):
    cells = json.loads((FOLDER / f"{name}.ipynb").read_text("utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


@pytest.mark.parametrize("name", NAMES)
def test_small_outputs_are_stored(name):
    kinds = [output["output_type"] for cell in code_cells(name) for output in cell["outputs"]]
    assert len(kinds) >= 2 and "error" not in kinds
    assert (FOLDER / f"{name}.ipynb").stat().st_size < 150_000


@pytest.mark.parametrize("name", NAMES)
def test_in_colab_each_installs_what_is_uploaded(name, monkeypatch):
    commands = []
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr(
        subprocess, "run", lambda line, **_: commands.append(line) or subprocess.CompletedProcess(line, 0)
    )
    for module in ("google.colab", "google.colab.files"):
        monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(upload=lambda: {"main (1).zip": b""}))
    exec("".join(code_cells(name)[0]["source"]), {})
    assert commands == [[sys.executable, "-m", "pip", "install", "-q", "./main (1).zip"]]
