"""What each feature adds to a drafting pass, in each family. Weights are random, and large models lose most layers."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks.families import random_model
from benchmarks.interfaces.overheads import median_ratios
from tidar_jax.api import Model
from tidar_jax.config import model as shapes

_SHAPES = {
    "smollm2": shapes.SMOLLM2_135M,
    "qwen": dataclasses.replace(shapes.QWEN2_5_1_5B, layers=2),
    "mistral": dataclasses.replace(shapes.MISTRAL_7B, layers=1),
    "gemma3": shapes.GEMMA3_270M,
    "gemma4": dataclasses.replace(shapes.GEMMA4_E2B, layers=5, full_layers=(4,), shared_layers=0),
}
_SAMPLED = {"temperature": 0.8, "seed": 0}
_FEATURES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "every pass": {"passes": 1},
    "stop": {"stop": ["never"]},
    "logprobs": {"logprobs": True, "top_logprobs": 5},
    "penalty": {"repetition_penalty": 1.2},
    "temperature": _SAMPLED,
    "top-p": _SAMPLED | {"top_p": 0.9},
    "top-k": _SAMPLED | {"top_k": 40},
    "min-p": _SAMPLED | {"min_p": 0.05},
}
_TURNS = 3


def _seconds_of_a_pass(model: Model, options: dict[str, Any]) -> float:
    """By the wall clock, from the first token on, so that the host's work counts."""
    updates = model.updates([[5, 6, 7]], **{"rows": 6, "max_new_tokens": 24, "passes": 64} | options)
    first, started = next(updates), time.perf_counter()
    *_, last = updates
    assert not first.result
    return (time.perf_counter() - started) / (last.result.forwards - 1)


def _features(family: str) -> str:
    model = random_model(_SHAPES[family])
    _, *turns = ([_seconds_of_a_pass(model, options) for options in _FEATURES.values()] for _ in range(1 + _TURNS))
    return f"{1e3 * statistics.median(turn[0] for turn in turns):.0f} ms, {median_ratios(_FEATURES, turns)}"


FEATURES: dict[str, Callable[[], str]] = {f"features_{name}": functools.partial(_features, name) for name in _SHAPES}
