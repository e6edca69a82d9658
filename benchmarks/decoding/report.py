"""From each contestant's answers to a table and the ratios that matter."""

import statistics
from typing import NamedTuple, Self

from benchmarks.decoding import ours
from benchmarks.decoding.contestant import Answer, Contestant, Task


class Lap(NamedTuple):
    """One contestant's work on one batch of prompts."""

    outputs: list[list[int]]
    tokens: int
    passes: int
    seconds: float

    @classmethod
    def of(cls, prompts: list[list[int]], answers: list[Answer], task: Task) -> Self:
        outputs = [answer.token_ids for answer in answers]
        if task.times_prefill:
            return cls(outputs, len(prompts[0]), 1, answers[0].prefill_seconds)
        # The rows of a batch start together, so it lasts as long as the slowest.
        tokens, seconds = sum(len(ids) - 1 for ids in outputs), max(answer.decode_seconds for answer in answers)
        return cls(outputs, tokens, sum(answer.passes for answer in answers), seconds)


class Score(NamedTuple):
    contestant: Contestant
    laps: list[Lap]

    @property
    def name(self) -> str:
        return f"{self.contestant.family} {self.contestant.variant}"

    @property
    def speed(self) -> float:
        return sum(lap.tokens for lap in self.laps) / sum(lap.seconds for lap in self.laps)

    @property
    def tokens_per_pass(self) -> float:
        return sum(lap.tokens for lap in self.laps) / sum(lap.passes for lap in self.laps)

    @property
    def outputs(self) -> list[list[int]]:
        return [ids for lap in self.laps for ids in lap.outputs]


def report(scores: list[Score], task: Task, bandwidth: float) -> None:
    is_one_stream = task.batch_size == 1 and not task.times_prefill
    print(f"{'tokens/s':>9}{'T/NFE':>7}{'limit':>7}{'same':>6}")
    for score in scores:
        per_pass = "" if task.times_prefill else f"{score.tokens_per_pass:.2f}"
        limit = f"{score.speed * score.contestant.weight_bytes / bandwidth:.0%}" if is_one_stream else ""
        same = sum(a == b for a, b in zip(score.outputs, scores[0].outputs, strict=True))
        print(f"{score.speed:>9.1f}{per_pass:>7}{limit:>7}{same:>6}  {score.name}")
    for score in scores:
        if score.contestant.family == ours.FAMILY:
            _compare(score, scores, is_one_stream)


def _compare(score: Score, scores: list[Score], is_one_stream: bool) -> None:
    """With our `ar` and with each peer's best, among those whose weights are as precise."""
    alike = [other for other in scores if other.contestant.is_quantised == score.contestant.is_quantised]
    alike.sort(key=lambda other: other.speed)
    fastest = {o.contestant.family: o for o in alike if o.contestant.family != ours.FAMILY or o.contestant.is_our_ar}
    for rival in fastest.values():
        if rival is score:
            continue
        pairs = [(a, b) for a, b in zip(score.laps, rival.laps, strict=True) if a.tokens and b.tokens]
        median = statistics.median(a.tokens / a.seconds / (b.tokens / b.seconds) for a, b in pairs)
        ratio = score.speed / rival.speed
        line = f"{score.name} / {rival.name}: {ratio:.2f}, paired median {median:.2f}"
        if rival.contestant.is_our_ar and is_one_stream:
            line += f", a pass costs {score.tokens_per_pass / ratio:.2f} plain ones"
        print(line)
