"""The one forward pass behind training, prefill and every decoding method."""

import dataclasses
import functools
import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from tidar_jax.config.model import DrafterConfig, LayerConfig, ModelConfig
from tidar_jax.model.draft_head import DraftHead
from tidar_jax.model.layer import IsMask, Layer, RMSNorm, Shared, Stream
from tidar_jax.model.rope import rotation_at
from tidar_jax.model.weights import Params, as_weights, declare, map_parameters, stack_name
from tidar_jax.ops.attention import KeyRange, KeysValues, Mask, RangeMask
from tidar_jax.ops.device import Execution
from tidar_jax.ops.xla import Cap, InStack, Linear, Matrix

CLEAN = -1

# An entry for each layer that has keys and values of its own or, when layers are scanned, for each stack of them.
LayerKeysValues = tuple[KeysValues, ...]


class Rows(NamedTuple):
    """A pass's input. `slots` holds each mask's place in its block, or CLEAN; None means all rows are clean."""

    tokens: Int[Array, "batch rows"]
    positions: Int[Array, "batch rows"]
    slots: Int[Array, "batch rows"] | None = None


# Under jit, one trace serves all the layers of an unrolled model, which takes seconds off starting up.
_apply_layer = jax.jit(Layer.apply, static_argnums=0)


def _scan(layer: Layer, stacks: Params, count: int, x: Stream, past: Any, embeddings: Any, shared: Shared) -> Any:
    whole = jax.lax.stop_gradient(stacks)

    def apply(x: Stream, own: tuple[Any, ...]) -> Any:
        index, weights, past, embedding = own
        if layer.execution.int16:
            weights = map_parameters(
                lambda kind, w, stack: InStack(w, stack, index) if kind.is_base_matrix else w, weights, whole
            )
        return layer.apply(weights, x, past, embedding, shared)

    body = jax.checkpoint(apply, prevent_cse=False) if layer.execution.remat else apply
    return jax.lax.scan(body, x, (jnp.arange(count), stacks, past, embeddings))


class Transformer(nn.Module):
    """Reads past keys and values, and returns the pass's new ones. What to keep is the caller's choice."""

    config: ModelConfig
    drafter: DrafterConfig | None = None
    execution: Execution = Execution()

    @nn.compact
    def __call__(
        self, rows: Rows, mask: Mask, past: Any = None
    ) -> tuple[Float[Array, "batch rows width"], LayerKeysValues]:
        config = self.config
        x = self._embed(rows, "", config.width) * (math.sqrt(config.width) if config.scales_embedding else 1)
        if not config.tied:
            declare(self, "output", config.vocab_size, config.width)
        is_mask = None if rows.slots is None else rows.slots != CLEAN
        x, new = self._through_layers(x, rows, mask, is_mask, past)
        return self.execution.ops.normalize(x, RMSNorm(config.width, config.norm_eps, name="final_norm")()), new

    @nn.nowrap
    def _embed(self, rows: Rows, prefix: str, width: int) -> Float[Array, "batch rows width"]:
        """A clean row by its token, and a mask by its slot."""
        x = self.execution.look_up(declare(self, f"{prefix}embedding", self.config.vocab_size, width), rows.tokens)
        if rows.slots is None:
            return x
        assert self.drafter, "mask rows need a drafter"
        masks = declare(self, f"{prefix}masks", self.drafter.block_size, width)
        return jnp.where((rows.slots != CLEAN)[..., None], masks[rows.slots], x)

    @nn.nowrap
    def _per_layer_embeddings(self, rows: Rows, x: Stream) -> Float[Array, "layers batch rows per_layer"]:
        """Half comes from a table of their own, and half from the main embedding."""
        config, size = self.config, self.config.per_layer_width
        total, by_layer = config.layers * size, (*x.shape[:2], config.layers, size)
        projected = self.execution.matmul(x, declare(self, "per_layer_projection", total, config.width))
        norm = RMSNorm(size, config.norm_eps, name="per_layer_norm")()
        projected = self.execution.ops.normalize(projected.reshape(by_layer) / math.sqrt(config.width), norm)
        looked_up = self._embed(rows, "per_layer_", total).reshape(by_layer) * math.sqrt(size)
        return jnp.moveaxis((projected + looked_up) / math.sqrt(2), 2, 0)

    @nn.nowrap
    def _through_layers(self, x: Stream, rows: Rows, mask: Mask, is_mask: IsMask, past: Any) -> tuple[Stream, Any]:
        config, scans, shapes = self.config, self.execution.scan, self.config.each_layer
        embeddings = self._per_layer_embeddings(rows, x) if config.per_layer_width else None
        new, latest = list[KeysValues](), dict[int, Any]()  # by window: the last new and past keys and values

        @functools.cache
        def shared_by(shape: LayerConfig) -> Shared:
            seen = mask.within(shape.window, rows.positions) if shape.window else mask
            shared = Shared(seen, rotation_at(rows.positions, config, shape, self.execution), is_mask)
            if shape.kv_heads:
                return shared
            return shared._replace(borrowed=jax.tree.map(itemgetter(-1 if scans else ...), latest[shape.window]))

        for layers in config.stacks if scans else [range(index, index + 1) for index in range(config.layers)]:
            shape, own = shapes[layers.start], slice(layers.start, layers.stop) if scans else layers.start
            its_past = past[len(new)] if past and shape.kv_heads else None
            layer = self._scanned(layers, shape) if scans else self._layer(layers.start, shape)
            x, its_new = layer(x, its_past, None if embeddings is None else embeddings[own], shared_by(shape))
            if its_new:
                new.append(its_new)
                latest[shape.window] = its_new, its_past
        return x, tuple(new)

    @nn.nowrap
    def _layer(self, index: int, shape: LayerConfig) -> Callable[..., Any]:
        name, fields = f"layer_{index}", (self.config, shape, self.drafter, self.execution)
        if self.is_initializing():
            return Layer(*fields, name=name)
        return functools.partial(_apply_layer, Layer(*fields, parent=None), self._weights_of(name))

    @nn.nowrap
    def _scanned(self, layers: range, shape: LayerConfig) -> Callable[..., Any]:
        name, fields = stack_name(layers), (self.config, shape, self.drafter, self.execution)
        if self.is_initializing():
            axes = {"variable_axes": {"params": 0, "drafter": 0}, "in_axes": (0, 0, nn.broadcast)}
            return nn.scan(Layer, split_rngs={"params": True}, length=len(layers), **axes)(*fields, name=name)  # type: ignore[arg-type]
        return functools.partial(_scan, Layer(*fields, parent=None), self._weights_of(name), len(layers))

    @nn.nowrap
    def _weights_of(self, name: str) -> Params:
        return {collection: tree[name] for collection, tree in self.variables.items() if name in tree}

    @nn.nowrap
    def forward(
        self, params: Params, rows: Rows, mask: Mask, past: LayerKeysValues | None = None
    ) -> tuple[Float[Array, "batch rows width"], Any]:
        hidden, new = self.apply(params, rows, mask, past)
        return jnp.asarray(hidden), new

    @nn.nowrap
    def output_weights(self, params: Params) -> Float[Array, "vocab width"]:
        return params["params"]["embedding" if self.config.tied else "output"]

    @nn.nowrap
    def logits(self, params: Params, hidden: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        return self.unembed(self.output_weights(params), hidden)

    @nn.nowrap
    def unembed(self, output: Matrix, hidden: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        return self.execution.project(hidden, Linear(output.shape[0], output), None, self.cap)

    @property
    def cap(self) -> Cap | None:
        return Cap(self.config.logit_cap) if self.config.logit_cap else None

    @nn.nowrap
    def causal_logits(self, params: Params, tokens: Int[Array, "batch length"]) -> Float[Array, "batch length vocab"]:
        """Of the next token at each position, for sequences that are padded on the right."""
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        hidden, _ = self.forward(params, Rows(tokens, positions), RangeMask(KeyRange(0 * positions, positions + 1)))
        return self.logits(params, hidden)

    @nn.nowrap
    def draft_head(self) -> DraftHead | None:
        """Its weights are `params["drafter"]["head"]`."""
        if self.drafter is None or not self.drafter.head_width:
            return None
        vocab = min(self.drafter.head_vocab, self.config.vocab_size)
        return DraftHead(self.drafter.head_width, vocab, self.execution, name="head", parent=None)

    @nn.nowrap
    def scanned(self, remat: bool = False) -> "Transformer":
        """For weights in the plain form, as in training."""
        return self.clone(execution=dataclasses.replace(self.execution, scan=True, remat=remat))

    @nn.nowrap
    def random_params(self, key: Array) -> Params:
        """With the layers stacked if they are scanned. The CPU kernels take only packed weights, so cannot make any."""
        zero = jnp.zeros((1, 1), jnp.int32)
        rows = Rows(zero, zero, zero if self.drafter else None)
        layers_key, head_key = jax.random.split(key)
        params = dict(self.init(layers_key, rows, RangeMask(KeyRange(zero, zero + 1))))
        if head := self.draft_head():
            params["drafter"] = {**params["drafter"], "head": head.random_params(head_key, self.config.width)}
        return params


@functools.partial(jax.jit, static_argnames="model")  # so that the base model's random weights are never made
def _fresh_drafter(model: Transformer, tables: dict[str, Array], key: Array) -> Params:
    weights = model.random_params(key)["drafter"]
    return as_weights(weights | {name: weights[name] + x.mean(0, dtype="float32") for name, x in tables.items()})


def fresh_drafter(model: Transformer, base: Params, key: Array) -> Params:
    """Untrained, with masks near the mean of the `base` model's embeddings."""
    tables = {name.replace("embedding", "masks"): x for name, x in base.items() if name.endswith("embedding")}
    return _fresh_drafter(model, tables, key)


@functools.cache
def plain_shapes(config: ModelConfig, drafter: DrafterConfig | None) -> Params:
    return jax.eval_shape(lambda: Transformer(config, drafter).scanned().random_params(jax.random.key(0)))
