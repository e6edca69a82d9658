"""What a decode pass takes through `generate`: the model, sampling, drafting and the host."""

import contextlib
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu_stages import models
from benchmarks.gpu_stages.bench import Bench, allow_triton_3_6
from benchmarks.toy_tokenizers import write_numbered_tokenizer
from tidar_jax.api import Model
from tidar_jax.config.model import DrafterConfig
from tidar_jax.decoding.requests import Result
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import pack_layers
from tidar_jax.ops.device import decoding_execution
from tidar_jax.text.tokenizer import Tokenizer

Case = tuple[DrafterConfig, dict[str, Any]]

_NEW_TOKENS, _REPEATS = 96, 3
_ADAPTER = DrafterConfig(block_size=8)
_PLAIN, _WIDE = (_ADAPTER, {"method": "ar"}), (_ADAPTER, {"rows": 64})
_TOKENS_PER_PASS = 3  # assumed; the bundled drafter gets 3 to 4 at 64 rows


def headline(bench: Bench) -> None:
    """Tokens/s at the 8B shape. With random weights few drafts hold, but a pass's work does not depend on how many."""
    bench.start_jax()
    allow_triton_3_6()
    with _random_model(bench, "8B", _ADAPTER) as model:
        prompts = _prompts(model, [bench.size(1024, 9)] * 8)
        for sampling in {}, {"temperature": 0.7, "top_p": 0.9, "seed": 0}:
            options = {"max_new_tokens": bench.size(128, 8), "batch_size": 1, **sampling}
            plain, drafted = (
                model.generate(prompts, **options, **how) for how in (_PLAIN[1], {"rows": bench.size(64, 4)})
            )
            plain_time, drafted_time = _milliseconds(plain), _milliseconds(drafted)
            speeds = 1e3 / plain_time, 1e3 * _TOKENS_PER_PASS / drafted_time
            same = sum(a.token_ids == b.token_ids for a, b in zip(plain, drafted, strict=True))
            bench.record(
                **sampling,
                attention=model.transformer.execution.attention,
                plain_milliseconds=plain_time,
                drafted_milliseconds=drafted_time,
                prefill_milliseconds=1e3 * statistics.median(run.prefill_seconds for run in plain),
                same_as_ar=same,
                summary=f"{'top-p' if sampling else 'greedy'}: {speeds[0]:.0f} tokens/s plain, {speeds[1]:.0f} drafted"
                f" if a pass gives {_TOKENS_PER_PASS}, ar's ids on {same} of {len(prompts)}",
            )


def passes(bench: Bench, name: str) -> None:
    paper = DrafterConfig(bench.size(16, 2), "bidirectional", lora_rank=0, head_width=0), {"method": "tidar"}
    cases = bench.size([_PLAIN, _WIDE, paper, (_ADAPTER, {"rows": 16})], [_PLAIN, paper])
    _compare(bench, name, cases, contexts=bench.size([128, 1024, 1920], [9]))


def long_passes(bench: Bench, name: str) -> None:
    """A stage apart, since a longer cache is compiled anew."""
    _compare(bench, name, [_PLAIN, _WIDE], contexts=bench.size([4096, 16000], [9, 20]))


def _compare(bench: Bench, name: str, cases: list[Case], contexts: list[int]) -> None:
    bench.start_jax()
    allow_triton_3_6()
    plain = {}
    for drafter, options in cases:
        with bench.guarded(**options), _random_model(bench, name, drafter) as model:
            prompts = _prompts(model, contexts) * _REPEATS
            results = model.generate(prompts, max_new_tokens=_NEW_TOKENS, batch_size=1, **options)
            for context in contexts:
                runs = [result for result in results if len(result.prompt_token_ids) == context]
                (rows,), time = {rows for run in runs for rows in run.rows_per_pass}, _milliseconds(runs)
                if rows == 1:
                    plain[context] = time
                ratio = time / plain[context] if context in plain else None
                bench.record(model=name, rows=rows, context=context, milliseconds=time, plain_passes=ratio)


@contextlib.contextmanager
def _random_model(bench: Bench, name: str, drafter: DrafterConfig) -> Iterator[Model]:
    execution = decoding_execution(bench.dtype, bench.attention, shape := bench.shape(name))
    params = pack_layers(models.random_params(shape, drafter, execution.dtype), execution)
    with tempfile.TemporaryDirectory() as folder:
        write_numbered_tokenizer(Path(folder), shape.vocab_size)
        yield Model(Transformer(shape, drafter, execution), params, Tokenizer(Path(folder)))


def _prompts(model: Model, lengths: list[int]) -> list[list[int]]:
    random = np.random.default_rng(0)
    return [random.integers(model.transformer.config.vocab_size, size=length).tolist() for length in lengths]


def _milliseconds(runs: list[Result]) -> float:
    """Of a pass."""
    return statistics.median(1e3 * run.decode_seconds / run.forwards for run in runs)
