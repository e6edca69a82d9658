"""What the decoding programs of Qwen3-8B compile to for a card, on a machine that has none.

    python -m benchmarks.compiled --card h100 --json

It needs JAX's CUDA plugin and ptxas. Nothing is autotuned, so a real card may choose other matmuls.
"""

import argparse
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

import jax

from benchmarks.cards import CARDS, Card
from tidar_jax.config.decoding import AttentionBackend, WeightDType
from tidar_jax.config.model import QWEN3_8B, DrafterConfig, ModelConfig
from tidar_jax.decoding.drafters import MaskDrafter
from tidar_jax.decoding.methods import Adaptive
from tidar_jax.decoding.state import DecodeConfig, State
from tidar_jax.decoding.step import advance
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import pack_layers
from tidar_jax.ops.device import decoding_execution, usual_rows

_NOT_LAUNCHES = {
    "kWhile",
    "kConditional",
    "kCommandBuffer",
    "kSequential",
    "kAsyncStart",
    "kAsyncDone",
    "kDynamicSliceFusion",
}


class Thunk(NamedTuple):
    """A step of XLA's runtime, or a label such as `body` or `true_branch`."""

    kind: str
    children: list["Thunk"]

    def find(self, kind: str) -> Iterator["Thunk"]:
        for child in self.children:
            yield from [child] * (child.kind == kind)
            yield from child.find(kind)

    def launches(self, branch: Callable[[list[int]], int]) -> int:
        """Kernels and copies. `branch` chooses between the counts of a conditional's branches."""
        counts = [child.launches(branch) for child in self.children]
        is_launch = self.kind.startswith("k") and self.kind not in _NOT_LAUNCHES
        return branch(counts) if self.kind == "kConditional" else is_launch + sum(counts)


class Program(NamedTuple):
    """The decode loop, and the body of its loop for each budget: one row, and then drafting."""

    compiled: Any
    passes: list[Thunk]


def compile_loop(
    card: Card,
    shape: ModelConfig = QWEN3_8B,
    context: int = 32768,
    dtype: WeightDType | None = None,
    attention: AttentionBackend = "auto",
    drafts: bool = True,
) -> Program:
    """As `load` and `generate` would, for one request."""
    execution = decoding_execution(dtype, attention, shape, card.devices[0])
    plain = Transformer(shape, DrafterConfig(block_size=8))
    budgets = (1, usual_rows(execution)) if drafts else (1,)
    method = Adaptive(budgets, block_size=8, first_slot=1)
    decoder = DecodeConfig(plain.clone(execution=execution), shape.vocab_size, (0,), method, MaskDrafter())

    def arguments() -> tuple[Any, ...]:
        params = pack_layers(plain.random_params(jax.random.key(0)), execution, int8=dtype == "int8")
        return params, State.idle(decoder, 1, context).with_cache(), 1, 1

    with tempfile.TemporaryDirectory() as folder:
        compiled = advance.lower(*card.holding(jax.eval_shape(arguments)), budgets).compile({"xla_dump_to": folder})
        (dump,) = Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
        _, *loops = _parse(dump.read_text(encoding="utf-8")).find("kWhile")
    if len(loops) != len(budgets):
        raise ValueError("a pass has a loop of its own, so its launches cannot be counted")
    return Program(compiled, [loop.children[-1] for loop in loops])


def _parse(text: str) -> Thunk:
    """XLA's listing, which nests by indentation. It does not indent `condition`, whose thunks stay the loop's own."""
    open_thunks = [(-1, Thunk("program", []))]
    for spaces, kind, label in re.findall(r"^( *)(?:\d+: (k\w+)|(body|\w+_branch|branch_?\d+):)", text, re.MULTILINE):
        while open_thunks[-1][0] >= len(spaces):
            open_thunks.pop()
        open_thunks[-1][1].children.append(thunk := Thunk(kind or label, []))
        open_thunks.append((len(spaces), thunk))
    return open_thunks[0][1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--card", choices=CARDS, default="h100")
    parser.add_argument("--dtype", choices=get_args(WeightDType))
    parser.add_argument("--attention", choices=["auto", "xla", "mosaic"], default="auto")
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # a program from the cache lists no thunks
    compiled, (plain, drafted) = compile_loop(CARDS[flags.card], dtype=flags.dtype, attention=flags.attention)
    figures = {
        "plain_kernels": plain.launches(min),  # greedy
        "drafted_kernels": drafted.launches(max),  # with both top-k and top-p
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
    }
    print(
        json.dumps(figures) if flags.json else "\n".join(f"{name:<16}{count:>14,}" for name, count in figures.items())
    )


if __name__ == "__main__":
    main()
