"""What a pass costs on this device, and so how many rows `adaptive` should give it."""

import contextlib
import functools
import hashlib
import json
import math
import os
import timeit
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tidar_jax.model.device import cache_folder
from tidar_jax.model.execution import Execution
from tidar_jax.model.layers import Params
from tidar_jax.model.transformer import Transformer

_BUDGETS = (2, 4, 8, 16, 32, 64)
_TOKENS_PER_DOUBLING = 0.45  # what twice the rows add to a pass, for a modest drafter
_DRAFTING_OVERHEAD = 1.15  # LoRA and the draft head


def best_budget(model: Transformer, costs: Sequence[float], batch: int, context: int) -> tuple[int, float]:
    """The rows for each request that promise the most tokens a second, and that pass's cost in plain passes."""
    config = model.config
    group = config.heads // config.kv_heads
    layer_weights = config.width * (2 * (config.heads + config.kv_heads) * config.head_dim + 3 * config.mlp_width)
    weights = config.layers * layer_weights + config.vocab_size * config.width
    cached = 2 * config.layers * config.kv_heads * config.head_dim * context

    def matmuls(rows: int) -> float:
        measured = 2 ** np.arange(len(costs))
        return float(np.interp(rows, measured, costs)) * max(1, rows / measured[-1])

    def seconds(rows: int) -> float:
        # Attention is a matmul too, with each request's cache for weights.
        return matmuls(batch * rows) + batch * cached / weights * matmuls(group * rows)

    relative = {1: 1.0} | {rows: _DRAFTING_OVERHEAD * seconds(rows) / seconds(1) for rows in _BUDGETS}
    best = max(relative, key=lambda rows: (1 + _TOKENS_PER_DOUBLING * math.log2(rows)) / relative[rows])
    return best, relative[best]


def matmul_costs(model: Transformer, params: Params) -> list[float]:
    """Seconds for the model's matmuls with 1, 2, 4, ... rows.

    Measured once and kept on disk, so that the same command makes the same choices every time.
    """
    machine = jax.local_devices()[0].device_kind, os.cpu_count(), jax.__version__
    name = hashlib.sha256(repr((machine, model.config, model.execution)).encode()).hexdigest()[:16]
    path = cache_folder() / f"row-costs-{name}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_text(encoding="utf-8"))
    costs = _measure(model, params)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(costs), encoding="utf-8")
    return costs


def _measure(model: Transformer, params: Params) -> list[float]:
    """Until rows are no longer cheap, from where on the cost grows with them."""
    layers = [params["params"][f"layer_{index}"] for index in range(model.config.layers)]
    weights = [x for x in jax.tree.leaves(layers) if x.ndim == 2] + [model.output_weights(params)]
    costs: list[float] = []
    while len(costs) < 11 and (not costs or costs[-1] < 3 * costs[0]):
        run = functools.partial(_matmuls, model.execution, weights, jnp.zeros((2 ** len(costs), 1)))
        costs.append(min(timeit.repeat(lambda: run().block_until_ready(), number=1, repeat=5)))  # noqa: B023
    return costs


@functools.partial(jax.jit, static_argnames="execution")
def _matmuls(execution: Execution, weights: list[Array], x: Array) -> Array:
    for weight in weights:
        inputs = jnp.tanh(x[:, :1] + jnp.arange(weight.shape[1]))
        x = jax.lax.optimization_barrier(execution.matmul(inputs, weight))
    return x
