"""The CPU kernels' first use on a machine: a tiny model, through them and through XLA, must come out the same."""

import jax
import numpy as np

from tidar_jax.attention.masks import KeysValues, TreeMask
from tidar_jax.config.model import DrafterConfig, ModelConfig
from tidar_jax.model.execution import Execution
from tidar_jax.model.packing import pack
from tidar_jax.model.transformer import CLEAN, Rows, Transformer
from tidar_jax.ops.cpu import compiler

_CONFIG = ModelConfig(vocab_size=32, width=64, mlp_width=512, layers=1, heads=2, kv_heads=1, head_dim=32)
_DRAFTER = DrafterConfig(block_size=2, lora_rank=4, lora_targets=("gate_up",), head_width=0)
_CACHED = 40


def require_working_kernels() -> None:
    """Raises if they cannot be built, or are wrong. A pass is remembered until the kernels, the CPU or JAX change."""
    compiler.cached(f"trial_{compiler.fingerprint(jax.__version__)}", _compare)


def _compare() -> bytes:
    random = np.random.default_rng(0)

    def draw(like: jax.ShapeDtypeStruct) -> np.ndarray:
        return np.float32((like.shape[-1] ** -0.5 * random.standard_normal(like.shape)).astype(jax.numpy.bfloat16))

    params = jax.tree.map(draw, jax.eval_shape(lambda: Transformer(_CONFIG, _DRAFTER).random_params(jax.random.key(0))))
    cache = (KeysValues(*random.standard_normal((2, 1, 1, _CACHED, _CONFIG.head_dim), np.float32)),)
    rows = Rows(*np.int32([[[3, 20]], [[_CACHED, _CACHED + 1]], [[CLEAN, 0]]]))
    mask = TreeMask(np.int32([_CACHED]), np.tri(2, dtype=bool)[None])  # type: ignore[arg-type]

    def hidden(execution: Execution, weights: dict) -> jax.Array:
        return jax.jit(Transformer(_CONFIG, _DRAFTER, execution).forward)(weights, rows, mask, cache)[0]

    expected, kernels = hidden(Execution(), params), Execution("cpu", "bfloat16", "cpu")
    if not np.allclose(hidden(kernels, pack(params, kernels)), expected, rtol=0, atol=1e-5):
        raise compiler.Unsupported("they disagree with XLA")
    return b"passed"
