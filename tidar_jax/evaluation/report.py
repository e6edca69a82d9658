"""A comparison's figures as tables and plots."""

import contextlib
import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tidar_jax.evaluation.comparison import PROMPT_SETS, SWEEPS

# Tables that read well both as text and as Markdown.


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """The first column is set to the left, and the others to the right. None is left blank."""
    columns = [[name, *(_cell(row.get(name)) for row in rows)] for name in rows[0]]
    for index, cells in enumerate(columns):
        width = max(3, *map(len, cells))
        cells[:] = [cell.rjust(width) if index else cell.ljust(width) for cell in cells]
        cells.insert(1, "-" * (width - 1) + (":" if index else "-"))
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)


# One look for every plot.


# Grey, then Okabe and Ito's colours, which stay apart with colour blindness.
COLOURS = ("#8c8c8c", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")

_STYLE: Any = {"axes.spines.top": False, "axes.spines.right": False, "axes.titlesize": 11, "legend.frameon": False}


@contextlib.contextmanager
def panels(
    path: Path, rows: int, columns: int, width: float = 3.4, height: float = 2.9, **shared: Any
) -> Iterator[Any]:
    """A grid of axes, saved to `path` on leaving. `width` and `height` are of each, in inches."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
        grid = figure.subplots(rows, columns, squeeze=False, **shared)
        for axes in grid.flat:
            axes.tick_params(labelbottom=True)
        yield grid
        figure.savefig(path, dpi=110)


# A comparison's figures as tables and plots.


Figures = dict[str, Any]
Groups = dict[str, list[Figures]]

_INSIDE: Any = {"fmt": "%.2f", "label_type": "center", "color": "white"}
_TITLES = {
    "prompts": "Given prompts",
    "adversarial": "Adversarial prompts, temperature 1",
    "drafts": "adaptive at a fixed budget, by where its drafts come from",
}
_POSITIONS = "1st accepted", "2nd", "3rd", "4th", "5th", "6th"


def tables(groups: Groups) -> str:
    return "\n\n".join(_sections(groups))


def _sections(groups: Groups) -> Iterator[str]:
    for name, cases in groups.items():
        if name in SWEEPS:
            option, _ = SWEEPS[name]
            yield f"## {cases[0]['name']} by {option}"
            yield table([{option: case["options"][option], **_speed(case)} for case in cases])
        else:
            yield f"## {_TITLES[name]}"
            views = (_speed, _positions, _steadiness) if name in PROMPT_SETS else (_speed, _positions)
            yield from (table([{"Method": case["name"], **view(case)} for case in cases]) for view in views)


def _with_interval(case: Figures, name: str) -> str:
    bounds = case[f"{name}_interval"]
    return f"{case[name]:.2f}" + (" ({:.2f}-{:.2f})".format(*bounds) if bounds else "")


def _positions(case: Figures) -> dict[str, Any]:
    """Past the list's end no token was accepted, or none was reached."""
    shares = [f"{share:.0%}" for share in [*case["acceptance_by_position"], 0]]
    return dict(itertools.zip_longest(_POSITIONS, shares[: len(_POSITIONS)]))


def _speed(case: Figures) -> dict[str, Any]:
    speeds = case["tokens_per_second"]
    return {
        "Rows": f"{case['rows_per_pass']:.1f}",
        "T/NFE": _with_interval(case, "tokens_per_forward"),
        "Tokens/s (range)": f"{statistics.median(speeds):.1f}"
        + f" ({min(speeds):.1f}-{max(speeds):.1f})" * (len(speeds) > 1),
        "Speed-up": _with_interval(case, "speed_up"),
        "Peak MB": round(case["peak_bytes"] / 1e6),
        "Same as ar": f"{case['same_as_ar']} of {case['prompts']}",
    }


def _steadiness(case: Figures) -> dict[str, Any]:
    waits = {"First token": case.get("first_token_seconds"), **case.get("gap_seconds", {})}
    return {
        "Worst T/NFE": case["worst_tokens_per_forward"],
        "No progress": f"{case['no_progress_share']:.0%}",
        **{f"{name} ms": f"{1e3 * seconds:.1f}" for name, seconds in waits.items() if seconds is not None},
    }


def plot_methods(groups: Groups, path: Path) -> None:
    sets = [name for name in PROMPT_SETS if name in groups]
    with panels(path, len(sets), 4, sharex="col") as rows:
        for name, (per_pass, speed, waits, lengths) in zip(sets, rows, strict=True):
            cases = groups[name]
            methods = [case["name"] for case in cases]
            per_pass.set_ylabel(_TITLES[name], weight="bold")
            _bars(per_pass, "Tokens a pass (T/NFE)", methods, [[case["tokens_per_forward"]] for case in cases], "%.2f")
            _bars(speed, "Tokens/s, with range", methods, [case["tokens_per_second"] for case in cases], "%.0f")
            _gaps(waits, methods, cases)
            _lengths(lengths, cases)
            for axes in speed, waits:  # the first panel names the lines and the colours
                axes.tick_params(labelleft=False)


def _bars(axes: Axes, title: str, methods: list[str], samples: list[list[float]], style: str) -> None:
    low, middle, high = np.percentile(samples, [0, 50, 100], axis=1)
    bars = axes.barh(methods, middle, xerr=[middle - low, high - middle], color=COLOURS[: len(methods)])
    axes.bar_label(bars, fmt=style, padding=3)
    axes.margins(x=0.18)
    axes.set_title(title)
    axes.invert_yaxis()


def _gaps(axes: Axes, methods: list[str], cases: list[Figures]) -> None:
    for rank, marker in (("p50", "o"), ("p95", "s"), ("p99", "x")):
        gaps = [1e3 * case.get("gap_seconds", {}).get(rank, np.nan) for case in cases]
        axes.plot(gaps, methods, marker, color="0.25", fillstyle="none", label=rank)
    axes.set(title="Milliseconds between tokens", ylim=(len(methods) - 0.3, -0.7))
    axes.legend(loc="best", handletextpad=0.1)


def _lengths(axes: Axes, cases: list[Figures]) -> None:
    width = 0.8 / max(len(cases) - 1, 1)
    for index, case in enumerate(cases[1:]):
        counts = np.array(case["passes_by_tokens"] + [0] * 7)
        shares = 100 * np.append(counts[1:6], counts[6:].sum()) / counts.sum()
        axes.bar(np.arange(6) - 0.4 + width * index, shares, width, align="edge", color=COLOURS[index + 1])
    axes.set(title="Passes by tokens committed, %", xticks=range(6), xticklabels=[*"12345", "6+"])


def plot_sweeps(groups: Groups, path: Path) -> None:
    swept = [name for name in SWEEPS if name in groups]
    if not swept:
        return
    with panels(path, 2, len(swept), sharey="row", width=2.6) as (upper, lower):
        upper[0].set_ylabel("T/NFE")
        lower[0].set_ylabel("Speed-up over ar")
        for name, per_pass, speed in zip(swept, upper, lower, strict=True):
            (option, _), cases = SWEEPS[name], groups[name]
            values = [f"{case['options'][option]:g}" for case in cases]
            per_pass.set_title(f"{cases[0]['name']}\nby {option}")
            speed.set_xlabel(option)
            for axes, key in ((per_pass, "tokens_per_forward"), (speed, "speed_up")):
                axes.bar_label(axes.bar(values, [case[key] for case in cases], 0.75, color=COLOURS[1]), **_INSIDE)
                axes.axhline(1, color="0.4", linestyle="--", linewidth=0.8, zorder=0)
