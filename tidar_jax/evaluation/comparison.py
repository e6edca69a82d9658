"""Every method on one checkpoint. The cases take turns, so that a busy moment on the machine slows them alike."""

import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tidar_jax.api import Model
from tidar_jax.config.decoding import ComparisonConfig, GenerationConfig
from tidar_jax.config.errors import require
from tidar_jax.decoding.drafters import Drafter, HeadDrafter, LookupDrafter, MaskDrafter
from tidar_jax.decoding.methods import fixed_rows, named_method
from tidar_jax.decoding.requests import Result, make_requests, tokens_per_forward
from tidar_jax.decoding.step import advance, state_for
from tidar_jax.evaluation.acceptance import acceptance_by_position, interval
from tidar_jax.ops.device import running_on, usual_rows

PROMPT_SETS = ("prompts", "adversarial")

# For each sweep: the option that it varies, and the method that it does so for.
SWEEPS = {
    "block_sizes": ("block_size", "anchor_lw"),
    "row_budgets": ("rows", "adaptive"),
    "betas": ("beta", "tidar"),
    "temperatures": ("temperature", "adaptive"),
    "batch_sizes": ("batch_size", "adaptive"),
}

DRAFTERS: dict[str, Drafter] = {
    "masks": MaskDrafter(uses_head=False),
    "masks+head": MaskDrafter(uses_lookup=False),
    "masks+head+lookup": MaskDrafter(),
    "head+lookup": HeadDrafter(),
    "lookup": LookupDrafter(),
}
_WATCHED = 2  # of each set's prompts, which are decoded once more to time each token

Prompts = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Case:
    """Equal cases are run once, whichever groups list them."""

    config: GenerationConfig
    prompts: Prompts
    drafts: str | None = None  # in place of the model's usual drafter

    @property
    def options(self) -> dict[str, Any]:
        return dataclasses.asdict(self.config) | ({"drafter": DRAFTERS[self.drafts]} if self.drafts else {})

    def name(self, model: Model) -> str:
        """The paper's methods and the Anchor note's draft from masks alone, so any other help is named."""
        method, drafter = str(self.config.method), model.transformer.drafter
        has_help = drafter and drafter.head_width and not self.config.plain_drafts
        return self.drafts or method + "+head+lookup" * bool(has_help and method not in ("ar", "adaptive"))

    @property
    def plain(self) -> "Case":
        drafting: dict[str, Any] = {"block_size": None, "rows": None, "beta": 1.0, "plain_drafts": False}
        return Case(dataclasses.replace(self.config, method="ar", **drafting), self.prompts)

    @property
    def turns(self) -> list[Prompts]:
        size = self.config.batch_size
        return [self.prompts[first : first + size] for first in range(0, len(self.prompts), size)]


@dataclass
class _Record:
    """`repeats` has every prompt's result from each repeat. The waits are from a round of their own."""

    repeats: list[list[Result]]
    first_token_seconds: list[float] = field(default_factory=list)
    gap_seconds: list[float] = field(default_factory=list)

    def turns(self, batch: int, repeat: int) -> tuple[list[int], list[float]]:
        """Each batch's tokens, and the time of its request that took longest."""
        turns = list(itertools.batched(self.repeats[repeat], batch))
        tokens = [sum(len(result.token_ids) for result in turn) for turn in turns]
        return tokens, [max(result.decode_seconds for result in turn) for turn in turns]

    def speeds(self, batch: int) -> list[float]:
        by_repeat = (self.turns(batch, repeat) for repeat in range(len(self.repeats)))
        return [sum(tokens) / sum(seconds) for tokens, seconds in by_repeat]


def expected_seconds(
    model: Model, prompts: Sequence[Sequence[int]], generation: GenerationConfig, config: ComparisonConfig
) -> float:
    """What `compare` will take, going by the compilation, passes and prefill of one plain answer."""
    groups = dict(_groups(model, tuple(map(tuple, prompts)), generation, config))
    prompt, started = [0] * min(256, model.transformer.config.context // 2), time.perf_counter()
    first = model.generate(prompt, method="ar", max_new_tokens=16)
    compiling = time.perf_counter() - started - first.prefill_seconds - first.decode_seconds
    one_pass, one_row = first.decode_seconds / first.forwards, first.prefill_seconds / len(prompt)

    def rows(case: Case) -> int:
        budgets = named_method(case.config, model.transformer.drafter, False).budgets
        return (
            case.config.batch_size * budgets[-1]
            if budgets
            else max(usual_rows(model.transformer.execution), case.config.batch_size)
        )

    def seconds(case: Case, number: int) -> float:
        tokens_per_pass = 1 if case.config.method == "ar" else 1.5 if case.config.temperature else 2.5
        passes = 1 + case.config.max_new_tokens / tokens_per_pass
        return passes * max(one_pass, one_row * rows(case)) + one_row * sum(map(len, case.turns[number]))

    programs = {(case.config.method, rows(case), case.config.batch_size, case.drafts) for case in _distinct(groups)}
    return len(programs) * compiling + sum(seconds(case, number) for _, case, number in _schedule(groups, config))


def compare(
    model: Model,
    prompts: Sequence[Sequence[int]],
    generation: GenerationConfig,
    config: ComparisonConfig,
    track: Callable[[list[Any], str], Iterable[Any]] = lambda items, _: items,
) -> dict[str, list[dict[str, Any]]]:
    """The figures of each case, by prompt set or sweep. `track` wraps each long loop, to show progress."""
    groups = dict(_groups(model, tuple(map(tuple, prompts)), generation, config))
    cases = _distinct(groups)
    records = {case: _Record([[] for _ in range(config.repeats)]) for case in cases}
    peaks = {case: _peak_bytes(model, case) for case in track(cases, "compiling")}
    for repeat, case, number in track(_schedule(groups, config), "timing"):
        if repeat is None:
            _watch(model, case, number, records[case])
        else:
            records[case].repeats[repeat] += model.generate(**_call(case, number))
    return {
        name: [
            {"name": case.name(model), **_figures(case, records[case], records[case.plain]), "peak_bytes": peaks[case]}
            for case in group
        ]
        for name, group in groups.items()
        if group
    }


def _groups(
    model: Model, prompts: Prompts, generation: GenerationConfig, config: ComparisonConfig
) -> Iterator[tuple[str, list[Case]]]:
    drafter = model.transformer.drafter
    require(drafter, "this model has no drafter, so there is nothing to compare with ar: train one")
    assert drafter

    def case(prompts: Prompts, method: str, **changes: Any) -> Case:
        # adaptive is run as users get it, and block_size is for the fixed layouts.
        usual: dict[str, Any] = {
            "method": method,
            "batch_size": 1,
            **({"block_size": None} if method == "adaptive" else {}),
        }
        chosen = dataclasses.replace(generation, **usual | changes)
        return Case(chosen, tuple(itertools.islice(itertools.cycle(prompts), max(len(prompts), chosen.batch_size))))

    methods = [method for method in dict.fromkeys(config.methods) if method != "ar"]
    yield "prompts", [case(prompts, "ar").plain, *(case(prompts, method) for method in methods)]
    fixed = functools.partial(case, prompts, "adaptive", rows=fixed_rows(drafter))
    sources = [name for name in dict.fromkeys(config.drafts) if drafter.head_width or "head" not in name]
    yield "drafts", [dataclasses.replace(fixed(plain_drafts=name == "masks"), drafts=name) for name in sources]
    if config.adversarial:
        hard = tuple(tuple(model.encode(prompt, raw=generation.raw)) for prompt in ADVERSARIAL_PROMPTS)
        plain = case(hard, "ar", temperature=1.0).plain
        yield "adversarial", [plain, *(case(hard, method, temperature=1.0) for method in methods)]
    for name, (option, method) in SWEEPS.items():
        values = [value for value in getattr(config, name) if option != "block_size" or value <= drafter.block_size]
        yield name, [case(prompts[: config.sweep_prompts], method, **{option: value}) for value in values]


def _distinct(groups: dict[str, list[Case]]) -> list[Case]:
    return list(dict.fromkeys(each for group in groups.values() for case in group for each in (case.plain, case)))


def _schedule(groups: dict[str, list[Case]], config: ComparisonConfig) -> list[tuple[int | None, Case, int]]:
    """Each call's repeat, its case and its turn. The repeat is None where each token is timed."""
    timed = [(repeat, *turn) for repeat in range(config.repeats) for turn in _in_turns(_distinct(groups))]
    watched = _in_turns([case for name in PROMPT_SETS for case in groups.get(name, [])])
    return [*timed, *((None, case, number) for case, number in watched if number < _WATCHED)]


def _in_turns(cases: Sequence[Case]) -> list[tuple[Case, int]]:
    return sorted(((case, number) for case in cases for number in range(len(case.turns))), key=lambda turn: turn[1])


def _call(case: Case, number: int) -> dict[str, Any]:
    """A prompt's seed follows from its place in the set, so every case draws the same samples."""
    prompts, first = case.turns[number], (case.config.seed or 0) + number * case.config.batch_size
    return {"prompts": prompts, "seeds": range(first, first + len(prompts)), **case.options}


def _watch(model: Model, case: Case, number: int, record: _Record) -> None:
    """As a reader sees it who is shown every pass. Tokens of one pass come with no time between them."""
    started = time.perf_counter()
    times = [time.perf_counter() for update in model.updates(passes=1, **_call(case, number)) for _ in update.token_ids]
    record.first_token_seconds.append(times[0] - started)
    record.gap_seconds += np.diff(times).tolist()


def _peak_bytes(model: Model, case: Case) -> int:
    """The compiler's count for the decode loop on one device: weights, cache and temporaries."""
    prompts = case.turns[0]
    decoder = model.decoder(prompts, **case.options)
    requests, rows = make_requests(model.transformer.config, case.prompts, case.config, None), decoder.budgets[-1]
    with running_on(model.mesh):
        state = state_for(decoder, len(prompts), max(request.limit for request in requests)).with_cache()
        program = advance.lower(model.params, state, 1, rows, decoder.compiled_with(rows)).compile()
    memory: Any = program.memory_analysis()
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes


def _figures(case: Case, record: _Record, plain: _Record) -> dict[str, Any]:
    results, batch = record.repeats[0], case.config.batch_size
    speeds, plain_speeds = record.speeds(batch), plain.speeds(batch)
    committed = np.concatenate([result.tokens_per_pass for result in results])
    tokens, passes = [len(result.token_ids) for result in results], [result.forwards for result in results]
    (ours, seconds), (theirs, plain_seconds) = record.turns(batch, 0), plain.turns(batch, 0)
    at_plain_speed = np.multiply(plain_seconds, ours) / theirs  # the two differ only for a method that is not lossless
    figures = {
        "options": dataclasses.asdict(case.config),
        "prompts": len(results),
        "tokens_per_forward": tokens_per_forward(results),
        "tokens_per_forward_interval": interval(tokens, passes),
        "worst_tokens_per_forward": min(tokens_per_forward([result]) for result in results),
        "rows_per_pass": float(np.concatenate([result.rows_per_pass for result in results]).mean()),
        "tokens_per_second": speeds,
        "speed_up": statistics.median(ours / theirs for ours, theirs in zip(speeds, plain_speeds, strict=True)),
        "speed_up_interval": interval(at_plain_speed.tolist(), seconds),
        "acceptance_by_position": acceptance_by_position(results),
        "by_prompt": {
            "tokens": tokens,
            "forwards": passes,
            "decode_seconds": [each.decode_seconds for each in results],
        },
        "passes_by_tokens": np.bincount(committed).tolist(),
        "no_progress_share": float(np.mean(committed <= 1)),
        "same_as_ar": sum(a.token_ids == b.token_ids for a, b in zip(results, plain.repeats[0], strict=True)),
    }
    if record.gap_seconds:
        figures["first_token_seconds"] = statistics.median(record.first_token_seconds)
        figures["gap_seconds"] = {f"p{rank}": float(np.percentile(record.gap_seconds, rank)) for rank in (50, 95, 99)}
    return figures


# Model-written prompts that ask for text which nothing before it foretells: a drafter's worst case.


ADVERSARIAL_PROMPTS = (
    "Continue this list of random numbers: 8241, 37, 90562, 714, 5, 66180, 2903,",
    "Write forty unrelated words, with no theme and no repeats: gravel, sonnet, yeast, orbit,",
    "Make up ten passwords of letters, digits and symbols, such as q7#Lm2!vX and 9zR$e0pK&w.",
    "Write a sentence that switches language at every word: Today wir mangeons una 美味しい",
    "Invent names for thirty alien towns, each unlike the rest: Vroxuul, Ithkemba, Ozzpryn,",
    "fj3 ;;qw 0x9Z~ lorp }{ 7& vvk zh-ua ??e 41b",
)
