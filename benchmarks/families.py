"""Each family's smallest real shape on the CPU kernels, with random weights, beside SmolLM2-135M's.

    python -m benchmarks.families [gemma3 gemma4 mistral] [--context 600]

The models take turns, so that each pair of times shares the machine's mood. Mistral's needs 16 GB.
"""

import argparse
import math
import statistics
import tempfile
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from benchmarks.toy_tokenizers import write_numbered_tokenizer
from tidar_jax.api import Model
from tidar_jax.config.model import GEMMA3_270M, GEMMA4_E2B, MISTRAL_7B, SMOLLM2_135M, DrafterConfig, ModelConfig
from tidar_jax.model.transformer import Transformer, plain_shapes
from tidar_jax.model.weights import pack_layers
from tidar_jax.ops.device import decoding_execution
from tidar_jax.text.tokenizer import Tokenizer

SHAPES = {"gemma3": GEMMA3_270M, "gemma4": GEMMA4_E2B, "mistral": MISTRAL_7B}
_TURNS, _TOKENS = 5, 12


def random_model(shape: ModelConfig) -> Model:
    """Until they are packed, all matrices are views of one array."""
    plain, execution = Transformer(shape, DrafterConfig(block_size=8)), decoding_execution()
    numbers = np.random.default_rng(0).normal(0, 0.02, 2**19).astype(execution.dtype)

    def draw(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        rows = np.lib.stride_tricks.sliding_window_view(numbers, leaf.shape[-1])
        return rows[: leaf.shape[0]] if leaf.ndim == 2 else np.ones(leaf.shape)

    params = jax.tree.map(draw, jax.eval_shape(plain.random_params, jax.random.key(0)))
    with tempfile.TemporaryDirectory() as folder:
        write_numbered_tokenizer(Path(folder), shape.vocab_size)
        return Model(plain.clone(execution=execution), pack_layers(params, execution), Tokenizer(Path(folder)))


def bytes_of_a_pass(shape: ModelConfig) -> int:
    """Of the weights that are multiplied, and not just looked up."""
    tables = {"per_layer_embedding"} | (set() if shape.tied else {"embedding"})
    weights = flatten_dict(plain_shapes(shape, None)["params"], sep="/")
    return sum(2 * math.prod(x.shape) for name, x in weights.items() if name not in tables)


def compare(name: str, reference: Model, context: int) -> None:
    model, prompt = random_model(SHAPES[name]), list(range(context))
    cases = (reference, {"method": "ar"}), (model, {"method": "ar"}), (model, {"rows": 8})
    prefixes, times = {each: each.prefix_cache() for each in (reference, model)}, [list[float]() for _ in cases]
    for _ in range(_TURNS):
        for (each, how), seen in zip(cases, times, strict=True):
            result = each.generate(prompt, max_new_tokens=_TOKENS, prefix=prefixes[each], **how)
            seen.append(result.decode_seconds / result.forwards)
    usual, plain, drafted = map(statistics.median, times)
    rate, usual_rate = bytes_of_a_pass(SHAPES[name]) / plain / 1e9, bytes_of_a_pass(SMOLLM2_135M) / usual / 1e9
    reads = f"reads {rate:.1f} GB/s, where SmolLM2 reads {usual_rate:.1f}"
    print(f"{name}: a plain pass takes {1e3 * plain:.1f} ms and {reads}; 8 rows cost {drafted / plain:.2f} of them")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(SHAPES))
    parser.add_argument("--context", type=int, default=100)
    flags, reference = parser.parse_args(), random_model(SMOLLM2_135M)
    for name in flags.families:
        compare(name, reference, flags.context)


if __name__ == "__main__":
    main()
