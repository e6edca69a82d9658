"""Where the package keeps what it can make again."""

from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return platformdirs.user_cache_path("tidar-jax")
