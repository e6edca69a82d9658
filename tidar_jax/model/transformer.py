"""The one forward pass behind training, prefill and every decoding method."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from tidar_jax.attention.masks import KeyRange, KeysValues, Mask, RangeMask
from tidar_jax.config.model import DrafterConfig, ModelConfig
from tidar_jax.model.draft_head import DraftHead
from tidar_jax.model.execution import Execution
from tidar_jax.model.layers import INIT, Layer, Params, RMSNorm, declare
from tidar_jax.model.rope import rotation_at

CLEAN = -1

# One entry a layer, or, when layers are scanned, one entry stacked along a new first axis.
LayerKeysValues = tuple[KeysValues, ...] | KeysValues

# Under jit, one trace serves all the layers of an unrolled model, which takes seconds off starting up.
_apply_layer = jax.jit(Layer.apply, static_argnums=0)


class Rows(NamedTuple):
    """A pass's input. `slots` holds each mask's place in its block, or CLEAN; None means all rows are clean."""

    tokens: Int[Array, "batch rows"]
    positions: Int[Array, "batch rows"]
    slots: Int[Array, "batch rows"] | None = None


class Transformer(nn.Module):
    """Reads a context of keys and values and returns the pass's own. What to keep is the caller's choice."""

    config: ModelConfig
    drafter: DrafterConfig | None = None
    execution: Execution = Execution()

    @nn.compact
    def __call__(
        self, rows: Rows, mask: Mask, context: Any = None
    ) -> tuple[Float[Array, "batch rows width"], LayerKeysValues]:
        config = self.config
        embedding = declare(self, "params", "embedding", INIT, config.vocab_size, config.width)
        x = self.execution.look_up(embedding, rows.tokens)
        if not config.tied:
            declare(self, "params", "output", INIT, config.vocab_size, config.width)
        is_mask = None
        if rows.slots is not None:
            assert self.drafter, "mask rows need a drafter"
            is_mask = rows.slots != CLEAN
            masks = declare(self, "drafter", "masks", INIT, self.drafter.block_size, config.width)
            x = jnp.where(is_mask[..., None], masks[rows.slots], x)

        shared = mask, rotation_at(rows.positions, config, self.execution), is_mask
        own: LayerKeysValues
        if self.execution.scan:
            x, own = self._scanned_layers()(x, context, *shared)
        else:
            by_layer = []
            for index in range(config.layers):
                x, layer_own = self._layer(f"layer_{index}")(x, context[index] if context else None, *shared)
                by_layer.append(layer_own)
            own = tuple(by_layer)
        return self.execution.ops.normalize(x, RMSNorm(config.width, config.norm_eps, name="final_norm")()), own

    @nn.nowrap
    def _layer(self, name: str) -> Callable[..., Any]:
        if self.is_initializing():
            return Layer(self.config, self.drafter, self.execution, name=name)
        weights = {collection: tree[name] for collection, tree in self.variables.items() if name in tree}
        return functools.partial(_apply_layer, Layer(self.config, self.drafter, self.execution, parent=None), weights)

    @nn.nowrap
    def _scanned_layers(self) -> Layer:
        return nn.scan(
            nn.remat(Layer, prevent_cse=False) if self.execution.remat else Layer,
            variable_axes={"params": 0, "drafter": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast, nn.broadcast, nn.broadcast),
            length=self.config.layers,
        )(self.config, self.drafter, self.execution, name="layers")

    @nn.nowrap
    def forward(
        self, params: Params, rows: Rows, mask: Mask, context: LayerKeysValues | None = None
    ) -> tuple[Float[Array, "batch rows width"], Any]:
        hidden, own = self.apply(params, rows, mask, context)
        return jnp.asarray(hidden), own

    @nn.nowrap
    def output_weights(self, params: Params) -> Float[Array, "vocab width"]:
        return params["params"]["embedding" if self.config.tied else "output"]

    @nn.nowrap
    def logits(self, params: Params, hidden: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        return self.execution.matmul(hidden, self.output_weights(params))

    @nn.nowrap
    def draft_head(self) -> DraftHead | None:
        """Its weights are `params["drafter"]["head"]`."""
        if self.drafter is None or not self.drafter.head_width:
            return None
        return DraftHead(self.drafter.head_width, self.execution, parent=None)

    @nn.nowrap
    def random_params(self, key: Array) -> Params:
        assert not self.execution.on_cpu_kernels, "the CPU kernels take weights that were made without them, and packed"
        zero = jnp.zeros((1, 1), jnp.int32)
        rows = Rows(zero, zero, zero if self.drafter else None)
        layers_key, head_key = jax.random.split(key)
        params = dict(self.init(layers_key, rows, RangeMask(KeyRange(zero, zero + 1))))
        if head := self.draft_head():
            params["drafter"] = {**params["drafter"], "head": head.random_params(head_key, self.config.width)}
        return params


def stack_layers(params: Params) -> Params:
    """From one entry a layer, which decoding uses, to the stacked form that `Execution.scan` uses."""
    stacked = {}
    for collection, weights in params.items():
        stacked[collection] = {name: tree for name, tree in weights.items() if not name.startswith("layer_")}
        if count := len(weights) - len(stacked[collection]):
            layers = (weights[f"layer_{index}"] for index in range(count))
            stacked[collection]["layers"] = jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)
    return stacked


def unstack_layers(params: Params) -> Params:
    unstacked = {}
    for collection, weights in params.items():
        unstacked[collection] = {name: tree for name, tree in weights.items() if name != "layers"}
        stacks, structure = jax.tree.flatten(weights.get("layers"))
        for index, arrays in enumerate(zip(*stacks, strict=True)):
            unstacked[collection][f"layer_{index}"] = jax.tree.unflatten(structure, arrays)
    return unstacked
