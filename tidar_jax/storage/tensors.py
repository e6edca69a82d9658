"""Safetensors files."""

import contextlib
import math
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16, which safetensors looks up)
import numpy as np
import safetensors
import safetensors.numpy

from tidar_jax.config.errors import InputError


def open_tensors(path: Path) -> Any:
    try:
        # Not mapped, or the whole file would count as our memory beside the arrays read from it.
        return safetensors.safe_open(path, framework="numpy", backend="pread")
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path} is missing, cut short or not safetensors: {error}") from None


def aligned_array(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """An empty array that JAX, on a CPU, takes over without a copy. Unlike the heap's, its memory is given back."""
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, which are quicker to fill
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


def save_tensors(path: Path, tensors: Mapping[str, Any], metadata: dict[str, str]) -> None:
    """Write the whole file or nothing."""
    unfinished = path.with_name(f"{path.name}.unfinished")
    # safetensors writes an array's memory as it lies, which would silently scramble a transposed view.
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    unfinished.touch()
    usual_mode = unfinished.stat().st_mode  # safetensors leaves its file readable by the owner alone
    try:
        safetensors.numpy.save_file(contiguous, unfinished, metadata)
    except safetensors.SafetensorError as error:  # which is how it reports a full disk
        unfinished.unlink(missing_ok=True)
        raise InputError(f"saving {path} failed: {error}") from None
    unfinished.chmod(usual_mode)
    unfinished.replace(path)
