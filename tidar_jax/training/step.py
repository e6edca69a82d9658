"""The optimiser and the train step."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import optax
from jaxtyping import Array, Int

from tidar_jax.config.training import OptimizerConfig
from tidar_jax.data.batches import Batch
from tidar_jax.model.layers import Params
from tidar_jax.training.objective import Metrics, Objective


class TrainState(NamedTuple):
    """`trained` holds the collections that the recipe changes, with layers stacked."""

    step: Int[Array, ""]
    trained: Params
    optimizer: Any


@dataclass(frozen=True)
class Optimizer:
    """Settings, and not Optax's functions, so that equal optimisers share a compiled step."""

    config: OptimizerConfig
    steps: int

    @property
    def schedule(self) -> optax.Schedule:
        peak, final_share = self.config.learning_rate, self.config.final_share
        assert peak is not None and final_share is not None, "fill these in with for_recipe"
        warmup = int(self.config.warmup_share * self.steps)
        return optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, self.steps, peak * final_share)

    @property
    def transformation(self) -> optax.GradientTransformation:
        rate, decay = self.schedule, self.config.weight_decay
        if self.config.name == "adam":
            update = optax.adamw(rate, b2=0.95, weight_decay=decay)
        else:
            # consistent_rms gives Muon's updates the size of Adam's, so one learning rate serves both.
            update = optax.contrib.muon(
                rate, beta=0.9, weight_decay=decay, consistent_rms=0.2, muon_weight_dimension_numbers=_matrix_axes
            )
        return optax.chain(optax.clip_by_global_norm(self.config.clip_norm), update)


def _matrix_axes(params: Any) -> Any:
    """Muon takes the matrices of linear maps. Embeddings, norms and biases, marked None, go to Adam."""

    def axes(path: tuple[Any, ...], x: Array) -> optax.contrib.MuonDimensionNumbers | None:
        is_linear = path[-1].key not in ("embedding", "output", "masks", "scale", "bias")
        return optax.contrib.MuonDimensionNumbers(x.ndim - 1, x.ndim - 2) if is_linear else None

    return jax.tree.map_with_path(axes, params)


@functools.partial(jax.jit, static_argnames=("objective", "optimizer"), donate_argnames="state")
def train_step(
    objective: Objective, optimizer: Optimizer, state: TrainState, frozen: Params, batch: Batch, key: Array
) -> tuple[TrainState, Metrics]:
    key = jax.random.fold_in(key, state.step)
    gradients, metrics = jax.grad(objective, has_aux=True)(state.trained, frozen, batch, key)
    updates, optimizer_state = optimizer.transformation.update(gradients, state.optimizer, state.trained)
    trained: Any = optax.apply_updates(state.trained, updates)
    metrics |= {"gradient_norm": optax.tree.norm(gradients), "learning_rate": optimizer.schedule(state.step)}
    return TrainState(state.step + 1, trained, optimizer_state), metrics
