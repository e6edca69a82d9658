"""The shapes of a transformer and of its drafter."""

import itertools
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tidar_jax.config.errors import require, require_choice, require_positive, require_range

Activation = Literal["silu", "gelu"]
BlockAttention = Literal["bidirectional", "causal"]
CleanAttention = Literal["causal", "block"]
ProjectionName = Literal["qkv", "out", "gate_up", "down"]
StoredDType = Literal["float32", "bfloat16", "float16"]

LARGEST_BLOCK = 64
# Far above any published model, and low enough that describing one takes little time or memory.
LARGEST = {
    "layers": 512,
    "heads": 1024,
    "kv_heads": 1024,
    "head_dim": 4096,
    "width": 2**17,
    "mlp_width": 2**20,
    "vocab_size": 2**22,
    "context": 2**40,
}
_LARGEST_OPTIONAL = {
    "window": 2**30,
    "window_theta": 1e30,
    "window_head_dim": LARGEST["head_dim"],
    "window_kv_heads": LARGEST["kv_heads"],
    "score_dim": 1e30,
    "shared_mlp_width": LARGEST["mlp_width"],
    "per_layer_width": LARGEST["width"],
    "logit_cap": 1e30,
}
_LARGEST_DRAFTER_WIDTH = 4096
_MOST_QUERY_SCALES = 2**20


@dataclass(frozen=True)
class RopeConfig:
    """Rotary position embedding. The fields after `theta` belong to the scaled kinds.

    Args:
        kind: How frequencies are scaled for a longer context.
        theta: The base of the frequencies.
        factor: How many times longer the context is made.
        original_context: For llama3 and yarn, the context before scaling.
        low_freq_factor: For llama3, as in transformers.
        high_freq_factor: For llama3, as in transformers.
        beta_fast: For yarn, as in transformers.
        beta_slow: For yarn, as in transformers.
        truncate: For yarn, as in transformers.
        amplitude: For yarn, transformers' attention_factor.
        query_growth: Scales the query at position p by 1 + query_growth * ln(1 + p // original_context).
        partial_rotary_factor: For proportional, the share of each head that is rotated.
    """

    kind: Literal["default", "linear", "llama3", "yarn", "proportional"] = "default"
    theta: float = 10_000.0
    factor: float = 1.0
    original_context: int = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    amplitude: float = 1.0
    query_growth: float = 0.0
    partial_rotary_factor: float = 1.0

    def __post_init__(self) -> None:
        require_positive("rope.theta", self.theta)
        require_positive("rope.factor", self.factor)
        for name in ("low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "amplitude"):
            require_positive(f"rope.{name}", getattr(self, name))
        require_range("rope.query_growth", self.query_growth, 0)
        require_range("rope.partial_rotary_factor", self.partial_rotary_factor, 0, 1)
        is_whole = self.partial_rotary_factor == 1
        require(is_whole or self.kind == "proportional", "rope.partial_rotary_factor needs the kind proportional")
        require(self.high_freq_factor > self.low_freq_factor, "rope.high_freq_factor must be above low_freq_factor")
        require(self.theta > 1 or self.kind != "yarn", "rope.theta must be above 1 for the kind yarn")
        require(self.factor == 1 or self.kind != "default", "rope.factor needs the kind linear, llama3 or yarn")
        require(self.amplitude == 1 or self.kind == "yarn", "rope.amplitude needs the kind yarn")
        if self.kind in ("llama3", "yarn") or self.query_growth:
            require_range("rope.original_context", self.original_context, 1)


class LayerConfig(NamedTuple):
    """What may differ from layer to layer. A layer that reads another's keys and values has no `kv_heads`."""

    window: int
    rope: RopeConfig
    head_dim: int
    kv_heads: int
    mlp_width: int
    values_from_keys: bool

    def qkv_heads(self, query_heads: int) -> int:
        return query_heads + self.kv_heads * (1 if self.values_from_keys else 2)


@dataclass(frozen=True)
class ModelConfig:
    """A Llama-style decoder. The fields from `activation` on are for what Gemma adds.

    Args:
        vocab_size: Rows of the embedding; 0 takes the tokenizer's size.
        width: Of the residual stream.
        mlp_width: Of the gated MLP.
        layers: How many.
        heads: Query heads, a multiple of kv_heads.
        kv_heads: Key and value heads.
        head_dim: The size of each head.
        context: The most tokens that prompt and output may hold together.
        norm_eps: Of every RMSNorm.
        qkv_bias: Whether queries, keys and values have a bias, as in Qwen2.
        out_bias: Whether attention's output has one.
        mlp_bias: Whether the MLP has them.
        qk_norm: Whether queries and keys are normalised, as in Qwen3.
        tied: Whether the output head is the embedding.
        window: A sliding window: how many keys a token sees, its own included. With 0, all.
        full_layers: The layers, counted from 0, that have no window.
        activation: Of the gated MLP. gelu is the approximation by tanh.
        window_theta: Windowed layers have plain RoPE with this base. With 0, they have `rope`.
        window_head_dim: In windowed layers; 0 takes head_dim.
        window_kv_heads: In windowed layers; 0 takes kv_heads.
        scales_embedding: Whether embeddings are multiplied by the root of their width.
        post_norms: Whether what a layer adds to the residual stream is normalised first.
        score_dim: Attention's scores are divided by its root; 0 takes the head's size.
        value_norm: Whether values are normalised.
        values_from_keys: Whether layers with no window use the keys' projection for their values too.
        shared_layers: How many of the last layers read the keys and values of the last other layer of their kind.
        shared_mlp_width: In those layers; 0 takes mlp_width.
        per_layer_width: Of the embedding that each layer has for each token; 0 for none.
        layer_scale: Whether each layer ends by multiplying the residual stream by a number of its own.
        logit_cap: Logits become logit_cap * tanh(logit / logit_cap); 0 for no cap.
    """

    vocab_size: int = 0
    width: int = 64
    mlp_width: int = 192
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    context: int = 1024
    norm_eps: float = 1e-5
    rope: RopeConfig = RopeConfig()
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied: bool = True
    window: int = 0
    full_layers: tuple[int, ...] = ()
    activation: Activation = "silu"
    window_theta: float = 0.0
    window_head_dim: int = 0
    window_kv_heads: int = 0
    scales_embedding: bool = False
    post_norms: bool = False
    score_dim: float = 0.0
    value_norm: bool = False
    values_from_keys: bool = False
    shared_layers: int = 0
    shared_mlp_width: int = 0
    per_layer_width: int = 0
    layer_scale: bool = False
    logit_cap: float = 0.0

    def __post_init__(self) -> None:
        for name, largest in LARGEST.items():
            require_range(name, getattr(self, name), 0 if name == "vocab_size" else 1, largest)
        require_range("norm_eps", self.norm_eps, 0)
        if self.rope.query_growth:
            require_range("context", self.context, 1, _MOST_QUERY_SCALES * self.rope.original_context)
        require_choice("activation", self.activation, Activation)
        for name, most in (_LARGEST_OPTIONAL | {"shared_layers": self.layers - 1}).items():
            require_range(name, getattr(self, name), 0, most)
        for index in self.full_layers:
            require_range("each of full_layers", index, 0, self.layers - 1)
        windows = {layer.window for layer in self.cached_layers}
        for layer in self.each_layer:
            require(self.heads % (layer.kv_heads or 1) == 0, f"heads ({self.heads}) must be a multiple of kv_heads")
            require(layer.head_dim % 2 == 0, f"head_dim must be even, not {layer.head_dim}")
            require(layer.window in windows, "each of the shared_layers needs an earlier layer of its kind to read")

    @property
    def each_layer(self) -> list[LayerConfig]:
        full = LayerConfig(0, self.rope, self.head_dim, self.kv_heads, self.mlp_width, self.values_from_keys)
        rope = RopeConfig(theta=self.window_theta) if self.window_theta else self.rope
        sizes = self.window_head_dim or self.head_dim, self.window_kv_heads or self.kv_heads, self.mlp_width
        windowed = LayerConfig(self.window, rope, *sizes, False) if self.window else full
        layers = [full if index in self.full_layers else windowed for index in range(self.layers)]
        for index in range(self.layers - self.shared_layers, self.layers):
            layers[index] = layers[index]._replace(kv_heads=0, mlp_width=self.shared_mlp_width or self.mlp_width)
        return layers

    @property
    def cached_layers(self) -> list[LayerConfig]:
        return self.each_layer[: self.layers - self.shared_layers]

    @property
    def stacks(self) -> list[range]:
        """The runs of layers that are alike."""
        ends = itertools.accumulate(len(list(run)) for _, run in itertools.groupby(self.each_layer))
        return list(itertools.starmap(range, itertools.pairwise([0, *ends])))


@dataclass(frozen=True)
class DrafterConfig:
    """A drafter as it was trained. `training.DrafterChoices` explains the fields."""

    block_size: int = 4
    block_attention: BlockAttention = "causal"
    drop_first: float = 0.9
    lora_rank: int = 16
    lora_scale: float = 3.0
    lora_targets: tuple[ProjectionName, ...] = ("qkv", "out", "gate_up", "down")
    head_width: int = 256
    clean_attention: CleanAttention = "causal"
    head_vocab: int = 3072

    def __post_init__(self) -> None:
        require_range("drafter.block_size", self.block_size, 2, LARGEST_BLOCK)
        require_choice("drafter.block_attention", self.block_attention, BlockAttention)
        require_choice("drafter.clean_attention", self.clean_attention, CleanAttention)
        require_range("drafter.drop_first", self.drop_first, 0, 1)
        require_range("drafter.lora_rank", self.lora_rank, 0, _LARGEST_DRAFTER_WIDTH)
        require_range("drafter.lora_scale", self.lora_scale, -1e6, 1e6)
        for target in self.lora_targets:
            require_choice("each of drafter.lora_targets", target, ProjectionName)
        require_range("drafter.head_width", self.head_width, 0, _LARGEST_DRAFTER_WIDTH)
        require_range("drafter.head_vocab", self.head_vocab, 0)
        require(self.head_vocab % 16 == 0, f"drafter.head_vocab must be a multiple of 16, not {self.head_vocab}")


# The shapes of published models, for tests and benchmarks that need their sizes but not their weights.


SMOLLM2_135M = ModelConfig(
    vocab_size=49152,
    width=576,
    mlp_width=1536,
    layers=30,
    heads=9,
    kv_heads=3,
    head_dim=64,
    context=8192,
    rope=RopeConfig(theta=1e5),
)

QWEN2_5_1_5B = ModelConfig(
    vocab_size=151936,
    width=1536,
    mlp_width=8960,
    layers=28,
    heads=12,
    kv_heads=2,
    head_dim=128,
    context=131072,
    norm_eps=1e-6,
    rope=RopeConfig(theta=1e6),
    qkv_bias=True,
)

QWEN3_8B = ModelConfig(
    vocab_size=151936,
    width=4096,
    mlp_width=12288,
    layers=36,
    heads=32,
    kv_heads=8,
    head_dim=128,
    context=40960,
    norm_eps=1e-6,
    rope=RopeConfig(theta=1e6),
    qk_norm=True,
    tied=False,
)

MISTRAL_7B = ModelConfig(
    vocab_size=32000,
    width=4096,
    mlp_width=14336,
    layers=32,
    heads=32,
    kv_heads=8,
    head_dim=128,
    context=32768,
    tied=False,
    window=4096,
)

GEMMA3_270M = ModelConfig(
    vocab_size=262144,
    width=640,
    mlp_width=2048,
    layers=18,
    heads=4,
    kv_heads=1,
    head_dim=256,
    context=32768,
    norm_eps=1e-6,
    rope=RopeConfig(theta=1e6),
    qk_norm=True,
    window=512,
    full_layers=(5, 11, 17),
    activation="gelu",
    window_theta=1e4,
    scales_embedding=True,
    post_norms=True,
)

GEMMA4_E2B = replace(
    GEMMA3_270M,
    width=1536,
    mlp_width=6144,
    layers=35,
    heads=8,
    head_dim=512,
    context=131072,
    rope=RopeConfig("proportional", theta=1e6, partial_rotary_factor=0.25),
    full_layers=tuple(range(4, 35, 5)),
    window_head_dim=256,
    score_dim=1,
    value_norm=True,
    shared_layers=20,
    shared_mlp_width=12288,
    per_layer_width=256,
    layer_scale=True,
    logit_cap=30.0,
)
