"""transformers' `generate`, plain and with prompt lookup."""

import functools
import time
from typing import Any

import torch
import transformers

from benchmarks.decoding.contestant import BASE_MODEL, Answer, Contestant, Task


class _Stopwatch(transformers.generation.BaseStreamer):
    """Is handed the prompt, and then the tokens of each pass."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def contestants(task: Task, variants: list[str]) -> list[Contestant]:
    def generate(model: Any, lookup: int | None, prompts: list[list[int]], seed: int) -> list[Answer]:
        stopwatch, ids = _Stopwatch(), torch.tensor(prompts)
        options = {"max_new_tokens": task.new_tokens, "do_sample": False, "prompt_lookup_num_tokens": lookup}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), streamer=stopwatch, **options)
        start, first, end = stopwatch.times[0], stopwatch.times[1], stopwatch.times[-1]
        return [Answer(output[0, ids.shape[1] :].tolist(), len(stopwatch.times) - 2, first - start, end - first)]

    listed, load = [], functools.cache(transformers.AutoModelForCausalLM.from_pretrained)
    for variant in variants or ["float32", "float32+lookup", "bfloat16", "bfloat16+lookup"]:
        dtype, _, looks_up = variant.partition("+")
        model = load(task.model or BASE_MODEL, dtype=dtype)
        run = functools.partial(generate, model, 10 if looks_up else None)
        listed.append(Contestant("transformers", variant, False, model.get_memory_footprint(), run))
    return listed
