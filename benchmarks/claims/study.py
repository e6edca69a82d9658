"""What the parts of the study share: the two checkpoints, the prompts, and figures with intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import tidar_jax
from tidar_jax.config.training import TrainConfig
from tidar_jax.evaluation.acceptance import interval
from tidar_jax.text.files import read_rows

MASKS_ALONE = {"plain_drafts": True, "block_size": 4}


class Ratio(NamedTuple):
    """Of two sums over prompts, with its 95% bootstrap interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, numerators: Sequence[float], denominators: Sequence[float]) -> "Ratio":
        return cls(sum(numerators) / sum(denominators), *interval(numerators, denominators))

    @classmethod
    def per_pass(cls, results: Sequence[Any]) -> "Ratio":
        return cls.of([len(result.token_ids) for result in results], [result.forwards for result in results])

    def __str__(self) -> str:
        return "{:.2f} ({:.2f}-{:.2f})".format(*self)


@dataclass(frozen=True)
class Study:
    config: TrainConfig
    adapter: str
    prompt_files: Sequence[Path]
    text: Path
    output: Path
    new_tokens: int

    def prompts(self, each: int | None = None) -> list[str]:
        return [row.fields["prompt"] for file in self.prompt_files for row in read_rows(file)[:each]]

    def converted(self, step: int | None = None) -> tidar_jax.Model:
        """In float32, since bfloat16 would round away much of what it has learnt."""
        return tidar_jax.load(self.config.folder, step=step, dtype="float32")

    def adapted(self) -> tidar_jax.Model:
        """The base model with a drafter, whose causal output is the base model's."""
        return tidar_jax.load(self.adapter)

    def checkpoints(self) -> dict[str, tidar_jax.Model]:
        return {"full": self.converted(), "adapter": self.adapted()}
