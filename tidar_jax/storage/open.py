"""Open whatever `--model` names."""

from pathlib import Path

from tidar_jax.config.errors import require
from tidar_jax.storage.bundle import Bundle, read_base
from tidar_jax.storage.drafter_file import read_drafter

RUN_FILE = "run.json"
BUNDLED_DRAFTER = Path(__file__).parents[1] / "bundled" / "smollm2-135m-instruct.safetensors"


def open_model(name: str | None, dtype: str, step: int | None = None, base: str | None = None) -> Bundle:
    """A training run's folder, a drafter file, or a Hugging Face folder or id. With no name, the bundled drafter."""
    path = Path(name).expanduser() if name else BUNDLED_DRAFTER
    if (path / RUN_FILE).is_file():
        from tidar_jax.storage.run import read_run  # Orbax takes seconds to import

        return read_run(path, dtype, step, base)
    require(step is None, f"step picks a checkpoint of a training run, and {path} is not one")
    if path.is_file():
        return read_drafter(path, dtype, base)
    require(base is None, f"base says where an adapter's base model is, and {path} is not an adapter")
    return read_base(str(name), dtype)
