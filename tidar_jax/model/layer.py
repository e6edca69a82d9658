"""One layer of the transformer: attention, the gated MLP, and a LoRA that only mask rows feel."""

from typing import Any, NamedTuple

from flax import linen as nn
from jaxtyping import Array, Bool, Float

from tidar_jax.config.model import DrafterConfig, LayerConfig, ModelConfig
from tidar_jax.model.weights import declare
from tidar_jax.ops.attention import KeysValues, Mask
from tidar_jax.ops.device import Execution
from tidar_jax.ops.sharding import by_batch
from tidar_jax.ops.xla import Finish, Gate, Heads, Linear, LoRA, Norm, Residual, Rotation

Stream = Float[Array, "batch rows width"]
IsMask = Bool[Array, "batch rows"] | None


class Shared(NamedTuple):
    """What alike layers have in common. `borrowed` are new and past keys and values, for layers that have none."""

    mask: Mask
    rotation: Rotation
    is_mask: IsMask
    borrowed: tuple[KeysValues, KeysValues | None] | None = None


class RMSNorm(nn.Module):
    """Holds a norm's weights. The operation that follows the norm applies it."""

    width: int
    eps: float

    @nn.compact
    def __call__(self) -> Norm:
        return Norm(declare(self, "scale", self.width), self.eps)


class Projection(nn.Module):
    """`finish(linear(norm(x)))`, with a LoRA that only mask rows feel."""

    outputs: int
    bias: bool
    drafter: DrafterConfig | None
    execution: Execution

    @nn.compact
    def __call__(self, x: Float[Array, "batch rows inputs"], is_mask: IsMask, norm: Norm | None, finish: Finish) -> Any:
        inputs, outputs, drafter, lora = x.shape[-1], self.outputs, self.drafter, None
        weight, bias = declare(self, "weight", outputs, inputs), declare(self, "bias", outputs) if self.bias else None
        if is_mask is not None and drafter and drafter.lora_rank and self.name in drafter.lora_targets:
            down = declare(self, "lora_down", drafter.lora_rank, inputs)
            lora = LoRA(down, declare(self, "lora_up", outputs, drafter.lora_rank), is_mask, drafter.lora_scale)
        return self.execution.project(x, Linear(outputs, weight, bias, lora), norm, finish)


class Layer(nn.Module):
    config: ModelConfig
    shape: LayerConfig
    drafter: DrafterConfig | None
    execution: Execution

    @nn.compact
    def __call__(
        self, x: Stream, past: KeysValues | None, embedding: Float[Array, "batch rows per_layer"] | None, shared: Shared
    ) -> tuple[Stream, KeysValues | None]:
        """`embedding` is the rows' own for this layer, in a model that has such."""
        scale = declare(self, "scale", 1) if self.config.layer_scale else None
        x, new = self.attention(by_batch(x), past, shared)
        if embedding is None:
            return self.mlp(x, shared.is_mask, scale), new
        return self.add_embedding(self.mlp(x, shared.is_mask, None), embedding, scale), new

    @nn.nowrap
    def attention(self, x: Stream, past: KeysValues | None, shared: Shared) -> tuple[Stream, KeysValues | None]:
        config, shape, (mask, rotation, is_mask, borrowed) = self.config, self.shape, shared
        query_norm = self._norm("query_norm", shape.head_dim) if config.qk_norm else None
        key_norm = self._norm("key_norm", shape.head_dim) if config.qk_norm and not borrowed else None
        value_eps = config.norm_eps if config.value_norm else None
        heads = Heads(rotation, query_norm, key_norm, shape.kv_heads, value_eps, shape.values_from_keys)
        qkv = self._projection("qkv", shape.qkv_heads(config.heads) * shape.head_dim, config.qkv_bias)
        queries, keys, values = qkv(x, is_mask, self._norm("attention_norm", config.width), heads)
        attended, new = self.execution.attend(queries, *(borrowed or (KeysValues(keys, values), past)), mask)
        x = self._projection("out", config.width, config.out_bias)(attended, is_mask, None, self._onto(x, "out"))
        return x, None if borrowed else new

    @nn.nowrap
    def mlp(self, x: Stream, is_mask: IsMask, scale: Array | None) -> Stream:
        config = self.config
        gate_up = self._projection("gate_up", 2 * self.shape.mlp_width, config.mlp_bias)
        gated = gate_up(x, is_mask, self._norm("mlp_norm", config.width), Gate(config.activation))
        down = self._projection("down", config.width, config.mlp_bias)
        return down(gated, is_mask, None, self._onto(x, "down", scale))

    @nn.nowrap
    def add_embedding(self, x: Stream, embedding: Float[Array, "batch rows per_layer"], scale: Array | None) -> Stream:
        config = self.config
        gated = self._projection("embedding_gate", config.per_layer_width)(
            x, None, None, Gate(config.activation, embedding)
        )
        return self._projection("embedding_out", config.width)(gated, None, None, self._onto(x, "embedding_out", scale))

    @nn.nowrap
    def _onto(self, x: Stream, projection: str, scale: Array | None = None) -> Residual:
        return Residual(
            x, self._norm(f"{projection}_norm", self.config.width) if self.config.post_norms else None, scale
        )

    @nn.nowrap
    def _projection(self, name: str, outputs: int, bias: bool = False) -> Projection:
        return Projection(outputs, bias, self.drafter, self.execution, name=name)

    @nn.nowrap
    def _norm(self, name: str, width: int) -> Norm:
        return RMSNorm(width, self.config.norm_eps, name=name)()
