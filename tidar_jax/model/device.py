"""What suits the device at hand."""

from pathlib import Path

import jax
import platformdirs

from tidar_jax.config.decoding import AttentionBackend, DType
from tidar_jax.config.errors import require, require_choice
from tidar_jax.model.execution import Execution


def choose_execution(dtype: DType | None = None, attention: AttentionBackend = "auto") -> Execution:
    """`auto` means XLA, since no kernel has yet passed on a real card. A named kernel never falls back."""
    device = jax.local_devices()[0]
    capability = float(getattr(device, "compute_capability", None) or 0) if device.platform == "gpu" else None
    dtype = dtype or ("float32" if device.platform == "cpu" else "float16" if capability and capability < 8 else "bfloat16")
    require_choice("dtype", dtype, DType)
    require_choice("attention", attention, AttentionBackend)
    if attention == "mosaic":
        require(capability == 9, f"attention mosaic needs a Hopper GPU (H100, H200), and this is {device.device_kind}")
        require(dtype != "float32", "attention mosaic needs the dtype bfloat16 or float16")
        require(jax.__version_info__ >= (0, 11, 2), f"attention mosaic needs jax 0.11.2 or newer, not {jax.__version__}")
    return Execution(device.platform, dtype, "xla" if attention == "auto" else attention)


def cache_folder() -> Path:
    return platformdirs.user_cache_path("tidar-jax")


def keep_compilations() -> None:
    """Cache compiled programs on disk, unless the user has told JAX where to."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
