"""Open whatever `--model` names."""

import dataclasses
from pathlib import Path

import jax

from tidar_jax.config.errors import InputError, require
from tidar_jax.config.folders import RUN_FILE, is_run, local_path
from tidar_jax.ops.sharding import has_mesh
from tidar_jax.storage.drafter_file import (
    SavedDrafter,
    attach,
    read_drafter,
    read_header,
    require_whole_header,
    with_drafter,
)
from tidar_jax.storage.hub import DRAFTER_FILE, faults_in, local_folder, require_small_files, weight_files
from tidar_jax.storage.pretrained import Bundle, read_base
from tidar_jax.text.tokenizer_files import TOKENIZER_FILES

BUNDLED_DRAFTER = Path(__file__).parents[1] / "bundled" / "smollm2-135m-instruct.safetensors"
_WEIGHTS_IN_ANY_FORMAT = ("*.safetensors", "pytorch_model*.bin", "consolidated*.pth", "*.gguf")


def open_model(
    name: str | None, dtype: str, step: int | None = None, base: str | None = None, fine_tune: str | None = None
) -> Bundle:
    """A run, an export, a drafter file, or a Hugging Face folder or id. With no name, the bundled drafter."""
    saved = open_saved(name or str(BUNDLED_DRAFTER), dtype, step, base)
    if fine_tune is None:
        return on_devices(saved if isinstance(saved, Bundle) else attach(*saved, dtype, base))
    require(base is None, "give base or fine_tune, not both")
    if isinstance(saved, Bundle) or isinstance(tuned := open_saved(fine_tune, dtype, None, None), SavedDrafter):
        raise InputError("with fine_tune, model must be an adapter, and fine_tune a whole model")
    return on_devices(with_drafter(tuned, saved))


def with_bundled_drafter(bundle: Bundle) -> Bundle:
    """If it has no drafter, and one in the package was trained on these very weights."""
    for path in BUNDLED_DRAFTER.parent.glob("*.safetensors") if bundle.drafter is None else ():
        if bundle.base and bundle.base.has(read_header(path)["base"]["fingerprint"]):
            return with_drafter(bundle, read_drafter(path))
    return bundle


def on_devices(bundle: Bundle) -> Bundle:
    """On a mesh, the weights were read straight into their shards."""
    return bundle if has_mesh() else dataclasses.replace(bundle, params=jax.device_put(bundle.params))


def open_saved(name: str, dtype: str | None, step: int | None, base: str | None) -> Bundle | SavedDrafter:
    """Only what `name` itself holds: a whole model, in `dtype` or else as stored, or an adapter.

    With no mesh, a run's weights are still on the host, so that an export need not copy them.
    """
    path = local_path(name)
    saved = _open_run(path, dtype, step) if _opens_as_run(path) else _open_files(name, dtype, step)
    is_adapter = isinstance(saved, SavedDrafter)
    require(is_adapter or base is None, f"base says where an adapter's base model is, and {name} is not an adapter")
    return saved


def _opens_as_run(path: Path) -> bool:
    """Beside a model's weights, `run.json` may be another tool's."""
    if not (path / RUN_FILE).is_file():
        return False
    require_small_files(path, [RUN_FILE])
    if not weight_files(path):
        return True
    require(not is_run(path), f"{path} holds both a training run and a model's weights; give each a folder of its own")
    return False


def _open_run(folder: Path, dtype: str | None, step: int | None) -> Bundle | SavedDrafter:
    from tidar_jax.storage import run  # Orbax takes seconds to import

    description = run.read_description(folder)
    with faults_in(folder / RUN_FILE):
        if description["base"] or description["drafter"]:  # a causal run has neither
            require_whole_header(description)
    if not description["base"]:
        require_small_files(folder / run.TOKENIZER_FOLDER, TOKENIZER_FILES)
        return run.read_run(folder, dtype or "float32", step)
    if step is None and not run.saved_steps(folder) and (folder / DRAFTER_FILE).is_file():
        return read_drafter(folder / DRAFTER_FILE)  # of a finished run, whose checkpoints were deleted
    return SavedDrafter(folder, description, run.read_checkpoint(folder, "float32", step)["drafter"])


def _open_files(name: str, dtype: str | None, step: int | None) -> Bundle | SavedDrafter:
    """A drafter file, or a folder with a model, a drafter or both."""
    require(step is None, f"step picks a checkpoint of a training run, and {name} is not one")
    is_file = (path := local_path(name)).is_file()
    file, folder = (path, str(path.parent)) if is_file else (local_folder(name) / DRAFTER_FILE, name)
    if not file.is_file():
        return read_base(folder, dtype)
    drafter = read_drafter(file)
    if not drafter.header["base"]:
        return with_drafter(read_base(folder, dtype), drafter)
    if is_file or not _has_weights(file.parent):
        return drafter
    return attach(*drafter, dtype, base=folder)  # a folder's own weights are the model, whichever the adapter names


def _has_weights(folder: Path) -> bool:
    files = {file.name for pattern in _WEIGHTS_IN_ANY_FORMAT for file in folder.glob(pattern)}
    return bool(files - {DRAFTER_FILE} or weight_files(folder))
