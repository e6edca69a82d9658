"""What decoding is asked for, and what it gives back."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from tidar_jax.config.decoding import GenerationConfig
from tidar_jax.config.errors import require, whole_number
from tidar_jax.config.model import ModelConfig
from tidar_jax.decoding.state import Logprobs
from tidar_jax.text.prompts import token_ids
from tidar_jax.text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length", "context"]


class Request(NamedTuple):
    """A prompt with its settings.

    Attributes:
        limit: On prompt and output together.
        seed: Of the sampling noise.
        given_seed: What repeats it: the prompt's own seed, or else the call's.
    """

    prompt: list[int]
    limit: int
    seed: int
    config: GenerationConfig
    given_seed: int | None = None

    def finish_reason(self, stopped: bool) -> FinishReason:
        has_all_its_room = self.limit == len(self.prompt) + self.config.max_new_tokens
        return "stop" if stopped else "length" if has_all_its_room else "context"

    def continued(self, tokenizer: Tokenizer) -> list[int]:
        """The end of the text that the output goes on from, if any. SentencePiece drops a space that starts a text."""
        return self.prompt[-1:] if self.config.raw or not tokenizer.has_template else []


def make_requests(
    model: ModelConfig, prompts: Sequence[Sequence[int]], config: GenerationConfig, seeds: Sequence[int | None] | None
) -> list[Request]:
    """A prompt with no seed of its own gets one from the call's seed and its index. With `n`, each comes n times."""
    context, requests = model.context, []
    seeds = [None] * len(prompts) if seeds is None else seeds
    require(len(seeds) == len(prompts), f"there are {len(seeds)} seeds for {len(prompts)} prompts")
    for index, (prompt, own) in enumerate(zip(prompts, seeds, strict=True)):
        name = "the prompt" if len(prompts) == 1 else f"prompt {index + 1}"
        require(0 < len(prompt) < context, f"{name} has {len(prompt)} tokens; this model takes 1 to {context - 1}")
        seed = _derived(config.seed or 0, index) if own is None else whole_number(f"{name}'s seed", own)
        require(0 <= seed < 2**64, f"{name}'s seed must be from 0 to 2^64 - 1")
        ids, given = token_ids(prompt, model.vocab_size), config.seed if own is None else seed
        limit = min(len(ids) + config.max_new_tokens, context)
        for sample in range(config.n or 1):
            requests.append(Request(ids, limit, _derived(seed, sample) if sample else seed, config, given))
    return requests


def _derived(seed: int, index: int) -> int:
    return int(np.random.SeedSequence([seed, index]).generate_state(1, np.uint64)[0])


TopLogprobs = list[list[tuple[int, float]]]  # for each position, ids and their log-probabilities, likeliest first


@dataclass(frozen=True)
class Result:
    """One prompt's output. `token_ids` ends with the EOS if one came. Neither time counts compilation.

    `seed` repeats a sampled output: it is the prompt's own if it was given one, and otherwise the call's.
    `logprobs` and `top_logprobs` are the model's own, at temperature 1. `sampled_logprobs` are those of the
    distribution that each token was drawn from, after the penalty, temperature, top-k, top-p and min-p.
    """

    text: str
    token_ids: list[int] = field(repr=False)
    prompt_token_ids: list[int] = field(repr=False)
    finish_reason: FinishReason
    forwards: int
    tokens_per_pass: list[int] = field(repr=False)
    rows_per_pass: list[int] = field(repr=False)
    text_per_pass: list[str] = field(repr=False)
    prefill_seconds: float
    decode_seconds: float
    seed: int | None = None
    logprobs: list[float] | None = field(default=None, repr=False)
    sampled_logprobs: list[float] | None = field(default=None, repr=False)
    top_logprobs: TopLogprobs | None = field(default=None, repr=False)
    cached_tokens: int = field(default=0, repr=False)

    @property
    def tokens_per_second(self) -> float:
        return tokens_per_second([self])

    def summary(self) -> str:
        per_pass = tokens_per_forward([self])
        speed = f"{len(self.token_ids)} tokens, {self.tokens_per_second:.1f} tokens/s, {per_pass:.2f} tokens a pass"
        return speed if self.seed is None else f"{speed}, seed {self.seed}"

    def caption(self, flag_prefix: str = "") -> str:
        """The summary, and whatever cut the answer short."""
        cut_short = {"length": f"; stopped at {flag_prefix}max_new_tokens", "context": "; the model's context is full"}
        return self.summary() + cut_short.get(self.finish_reason, "")

    def _repr_html_(self) -> str:
        return passes_html(self.text_per_pass, self.caption())


class Update(NamedTuple):
    """New text and tokens for the request at `index`, and its result once it has ended, or why it failed."""

    index: int  # type: ignore[assignment]
    text: str
    token_ids: list[int]
    result: Result | None
    error: str | None = None
    logprobs: list[float] | None = None
    top_logprobs: TopLogprobs | None = None


def listed(logprobs: Logprobs, top: int) -> tuple[list[float], list[float], TopLogprobs | None]:
    """As the three fields of a Result."""
    pairs = zip(logprobs.top_tokens[:, :top].tolist(), logprobs.top[:, :top].tolist(), strict=True)
    best = [list(zip(*pair, strict=True)) for pair in pairs] if top else None
    return logprobs.raw.tolist(), logprobs.sampled.tolist(), best


def tokens_per_forward(results: Sequence[Result]) -> float:
    """Tokens per pass: the paper's T/NFE."""
    return sum(len(result.token_ids) for result in results) / sum(result.forwards for result in results)


def tokens_per_second(results: Sequence[Result]) -> float:
    """Of results that were decoded one at a time."""
    return sum(len(result.token_ids) for result in results) / sum(result.decode_seconds for result in results)


# A model's text for a notebook, coloured by pass.


# Translucent, to suit light and dark themes.
_COLOURS = ("#0072b240", "#e69f0048", "#009e7340", "#cc79a748")


def passes_html(pieces: Sequence[str], caption: str) -> str:
    """In a `pre`, which a notebook's maths typesetter leaves alone."""
    spans = "".join(
        f'<span title="pass {number}" style="background:{_COLOURS[number % len(_COLOURS)]}">{html.escape(piece)}</span>'
        for number, piece in enumerate(pieces, 1)
    )
    style = "white-space:pre-wrap;word-break:normal;overflow-wrap:anywhere;line-height:1.6;margin:0"
    return f'<pre style="{style}"><b>{html.escape(caption)}</b>\n{spans}</pre>'
