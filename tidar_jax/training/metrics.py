"""`metrics.jsonl`, and the progress display."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from tidar_jax.training.objective import Metrics

_SHOWN = ("loss", "draft_run", "tokens_per_second", "held_out_loss", "tokens_per_forward")


def average(metrics: Sequence[Metrics]) -> dict[str, Any]:
    return jax.tree.map(lambda *values: np.mean(values, 0, dtype=float).tolist(), *jax.device_get(metrics))


class MetricsFile:
    def __init__(self, path: Path, resumed_step: int) -> None:
        """Drops the lines after `resumed_step`, whose steps will be run again."""
        self._path = path
        with path.open("a+b") as file:
            file.seek(0)
            kept = 0
            with contextlib.suppress(ValueError):  # half a line ends the file
                for line in file:
                    if json.loads(line)["step"] > resumed_step:
                        break
                    kept += len(line)
            file.truncate(kept)

    def write(self, record: dict[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")


def progress_display() -> Progress:
    counts = MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    columns = TextColumn("{task.description}"), BarColumn(20), *counts, TextColumn("{task.fields[note]}")
    return Progress(*columns, console=Console(stderr=True, highlight=False), refresh_per_second=2)


def summary(record: dict[str, Any]) -> str:
    return "  ".join(f"{name} {record[name]:.{0 if 'second' in name else 2}f}" for name in _SHOWN if name in record)
