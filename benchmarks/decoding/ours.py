"""tidar-jax, through `generate`."""

import functools
from typing import Any

import jax

import tidar_jax
from benchmarks.decoding.contestant import Answer, Contestant, Task

FAMILY = "tidar-jax"


@functools.cache
def load(model: str | None, dtype: Any) -> tidar_jax.Model:
    return tidar_jax.load(model, dtype=dtype)


def contestant(case: dict[str, Any], task: Task) -> Contestant:
    options = dict(case, max_new_tokens=task.new_tokens, batch_size=task.batch_size)
    model = load(options.pop("model", task.model), options.pop("dtype", None))

    def generate(prompts: list[list[int]], seed: int) -> list[Answer]:
        # Each call starts from an empty cache, so a prompt that has a call to itself is read whole.
        results = model.generate(prompts, seed=seed, **options)
        return [Answer(r.token_ids, r.forwards - 1, r.prefill_seconds, r.decode_seconds) for r in results]

    is_int8, is_ar = case.get("dtype") == "int8", case.get("method") == "ar"
    weight_bytes = sum(x.nbytes for x in jax.tree.leaves(model.params["params"] if is_ar else model.params))
    variant = " ".join(f"{key}={str(value).rpartition('/')[2]}" for key, value in case.items()) or "default"
    return Contestant(FAMILY, variant, is_int8, weight_bytes, generate, is_ar)
