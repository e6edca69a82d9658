"""What one way of calling costs over another. The ways take turns."""

import statistics
import timeit
from collections.abc import Callable, Iterable, Sequence

import jax
import psutil

from benchmarks.interfaces.commands import tidar
from benchmarks.interfaces.sizes import load
from tidar_jax.data.sources import arithmetic_problems


def median_ratios(names: Iterable[str], turns: Sequence[Sequence[float]]) -> str:
    """Each way's median cost, relative to the first's in the same turn."""
    return ", ".join(
        f"{name} {statistics.median(turn[index] / turn[0] for turn in turns):.3f}" for index, name in enumerate(names)
    )


def _ratios(ways: dict[str, Callable[[str], float]]) -> str:
    _, *turns = ([way(prompt) for way in ways.values()] for prompt in arithmetic_problems(25, seed=8))
    return median_ratios(ways, turns)


def streaming() -> str:
    """Wall time for 128 tokens. The command is given the model that is already loaded."""
    model = load()
    ways = {
        "generate": lambda prompt: model.generate(prompt, max_new_tokens=128),
        "stream": lambda prompt: list(model.stream(prompt, max_new_tokens=128)),
        "command": lambda prompt: tidar("decode", "--prompt", prompt, "--max_new_tokens=128"),
    }
    return _ratios({name: lambda p, way=way: timeit.timeit(lambda: way(p), number=1) for name, way in ways.items()})


def sampling() -> str:
    """Time for a pass of 8 rows, and of one."""
    model, sampled = load(), {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 0}

    def per_pass(prompt: str, **options: object) -> float:
        result = model.generate(prompt, max_new_tokens=48, **options)
        return result.decode_seconds / result.forwards

    def against_greedy(**layout: object) -> str:
        return _ratios({"greedy": lambda p: per_pass(p, **layout), "top-p": lambda p: per_pass(p, **layout, **sampled)})

    return f"8 rows: {against_greedy(rows=8)} | ar: {against_greedy(method='ar')}"


def repeated_calls() -> str:
    model, compiled, memory = load(), [], []
    model.generate("Warm up.")
    jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: compiled.append(event))
    for call, text in enumerate(arithmetic_problems(500, seed=9), 1):
        cap = 1 + call % 4 if call % 50 else 150
        model.generate(text[: 1 + call % 40], raw=True, max_new_tokens=cap, temperature=call % 3, seed=call)
        if call in (50, 275, 500):
            memory.append(f"{psutil.Process().memory_info().rss / 1e9:.2f} GB after {call}")
    return f"{sum('backend_compile' in event for event in compiled)} compilations, {', '.join(memory)}"


OVERHEADS = {function.__name__: function for function in (streaming, sampling, repeated_calls)}
