"""Statistics of accepted drafts, with intervals over prompts."""

from collections.abc import Sequence

import numpy as np

from tidar_jax.decoding.requests import Result

_RESAMPLES = 10_000


def interval(numerators: Sequence[float], denominators: Sequence[float]) -> list[float] | None:
    """The 95% bootstrap interval of a ratio of sums, to which each prompt gives one term of each."""
    if len(numerators) < 2:
        return None
    drawn = np.random.default_rng(0).integers(len(numerators), size=(_RESAMPLES, len(numerators)))
    ratios = np.take(numerators, drawn).sum(1) / np.take(denominators, drawn).sum(1)
    return np.percentile(ratios, [2.5, 97.5]).tolist()


def acceptance_by_position(results: Sequence[Result]) -> list[float]:
    """The share of passes that accepted an nth drafted token, among those that accepted the ones before it.

    Each answer's last pass is left out, since the answer's end cuts it short.
    """
    committed = [count for result in results for count in result.tokens_per_pass[:-1]]
    at_least = np.bincount(committed, minlength=2)[:0:-1].cumsum()[::-1]
    return (at_least[1:] / at_least[:-1]).tolist()
