"""The optimiser and the train step."""

import functools
from typing import Any, NamedTuple

import jax
import optax
from jaxtyping import Array, Int

from tidar_jax.config.training import TrainConfig
from tidar_jax.data.batches import Batch
from tidar_jax.model.layers import Params
from tidar_jax.training.objective import Metrics, Objective


class TrainState(NamedTuple):
    """`trained` holds the collections that the recipe changes, with layers stacked."""

    step: Int[Array, ""]
    trained: Params
    optimizer: Any


def learning_rate(config: TrainConfig) -> optax.Schedule:
    chosen, is_full = config.optimizer, config.recipe == "full"
    peak = chosen.learning_rate or (1e-5 if is_full else 4e-3)
    final_share = (0.3 if is_full else 0.02) if chosen.final_share is None else chosen.final_share
    warmup = int(chosen.warmup_share * config.steps)
    return optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, config.steps, peak * final_share)


def make_optimizer(config: TrainConfig) -> optax.GradientTransformation:
    rate, decay = learning_rate(config), config.optimizer.weight_decay
    if (config.optimizer.name or ("adam" if config.recipe == "full" else "muon")) == "adam":
        update = optax.adamw(rate, b2=0.95, weight_decay=decay)
    else:
        # consistent_rms gives Muon's updates the size of Adam's, so one learning rate serves both.
        update = optax.contrib.muon(
            rate, beta=0.9, weight_decay=decay, consistent_rms=0.2, muon_weight_dimension_numbers=_matrix_axes
        )
    return optax.chain(optax.clip_by_global_norm(config.optimizer.clip_norm), update)


def _matrix_axes(params: Any) -> Any:
    """Muon takes the matrices of linear maps. Embeddings, norms and biases, marked None, go to Adam."""

    def axes(path: tuple[Any, ...], x: Array) -> optax.contrib.MuonDimensionNumbers | None:
        is_linear = path[-1].key not in ("embedding", "output", "masks", "scale", "bias")
        return optax.contrib.MuonDimensionNumbers(x.ndim - 1, x.ndim - 2) if is_linear else None

    return jax.tree.map_with_path(axes, params)


@functools.partial(jax.jit, static_argnames=("objective", "optimizer"), donate_argnames="state")
def train_step(
    objective: Objective,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    frozen: Params,
    batch: Batch,
    key: Array,
) -> tuple[TrainState, Metrics]:
    gradients, metrics = jax.grad(objective, has_aux=True)(
        state.trained, frozen, batch, jax.random.fold_in(key, state.step)
    )
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.trained)
    state = TrainState(state.step + 1, optax.apply_updates(state.trained, updates), optimizer_state)  # type: ignore[arg-type]
    return state, {**metrics, "gradient_norm": optax.tree.norm(gradients)}
