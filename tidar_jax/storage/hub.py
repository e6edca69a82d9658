"""From a folder name or hub id to a local folder."""

from collections.abc import Sequence
from pathlib import Path

from tidar_jax.config.errors import InputError, require
from tidar_jax.text.tokenizer import TOKENIZER_FILES

MODEL_FILES = (*TOKENIZER_FILES, "model.safetensors", "model-*.safetensors", "model.safetensors.index.json")


def local_folder(name: str, patterns: Sequence[str] = MODEL_FILES) -> Path:
    """`name` if it is a folder, or else that hub model's files, downloaded as needed."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    require(not folder.exists(), f"{name} is a file, and a model is a folder")
    looks_local = name.startswith((".", "/", "~")) or (len(folder.parts) > 1 and folder.parent.is_dir())
    require(not looks_local, f"there is no folder {name}")

    import huggingface_hub  # slow, and needless for a folder

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"{name} is not a folder, and the Hugging Face hub did not serve it: {reason}") from None
