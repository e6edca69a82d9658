"""From each contestant's answers to a table and the ratios that matter."""

import statistics
from pathlib import Path
from typing import NamedTuple, Self

from matplotlib.figure import Figure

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


def chart(by_file: dict[str, list[Score]], path: Path) -> None:
    """A panel for each file of prompts. Each peer has its best settings for that file."""
    figure = Figure(figsize=(9, 1.9), layout="constrained")
    panels = figure.subplots(1, len(by_file), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (name, scores) in zip(panels, by_file.items(), strict=True):
        slowest_first = sorted(scores, key=lambda score: score.speed)
        best = {each.contestant.family + ", plain" * each.contestant.is_our_ar: each.speed for each in slowest_first}
        colours = ["#0072b2" if label == ours.FAMILY else "#b0b0b0" for label in best]
        axes.bar_label(axes.barh(list(best), list(best.values()), color=colours), fmt="%.0f", padding=3)
        axes.set(title=name.partition("_")[0].capitalize(), xlabel="tokens/s", xticks=[], xmargin=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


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
