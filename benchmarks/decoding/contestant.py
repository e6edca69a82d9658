"""What the benchmark asks of each decoder, and the limit that memory sets them all."""

import os
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORES = os.process_cpu_count() or 1


class Task(NamedTuple):
    model: str | None  # None is BASE_MODEL, with the bundled drafter on our side
    new_tokens: int
    batch_size: int
    context: int
    times_prefill: bool


class Answer(NamedTuple):
    """Prefill ends with the first token, and decoding is all that follows it."""

    token_ids: list[int]
    passes: int  # of decoding
    prefill_seconds: float
    decode_seconds: float


class Contestant(NamedTuple):
    family: str
    variant: str
    is_quantised: bool
    weight_bytes: int
    generate: Callable[[list[list[int]], int], list[Answer]]  # from one batch of prompts and a seed
    is_our_ar: bool = False


def memory_bandwidth() -> float:
    """Bytes a second, with every core reading its share of a gigabyte of the host's memory."""
    shares = np.array_split(np.ones(2**28, np.int32), CORES)
    with ThreadPoolExecutor(CORES) as pool:
        return 2**30 / min(timeit.repeat(lambda: list(pool.map(np.max, shares)), number=1, repeat=10))
