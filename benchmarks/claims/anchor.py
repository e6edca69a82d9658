"""The comparison that the Anchor note asks for, with its own drafts: from masks alone."""

import json
from collections.abc import Iterator
from typing import Any

from benchmarks.claims.study import MASKS_ALONE, Ratio, Study
from tidar_jax.config.decoding import ComparisonConfig, GenerationConfig
from tidar_jax.evaluation.comparison import SWEEPS, compare

_METHODS = "unanchored", "anchor_bss", "anchor_lw"


def anchor(study: Study) -> Iterator[dict[str, Any]]:
    for checkpoint, model in study.checkpoints().items():
        prompts = [model.encode(prompt) for prompt in study.prompts()]
        for temperature in (0, 1):
            generation = GenerationConfig(
                max_new_tokens=study.new_tokens, temperature=temperature, seed=0, **MASKS_ALONE
            )
            config = ComparisonConfig(_METHODS, drafts=(), adversarial=bool(temperature), **dict.fromkeys(SWEEPS, ()))
            groups = compare(model, prompts, generation, config)
            (study.output / f"anchor_{checkpoint}_{temperature}.json").write_text(json.dumps(groups), "utf-8")
            for group, cases in groups.items():
                setting = "adversarial" if group == "adversarial" else "sampled" if temperature else "greedy"
                bss = next(case for case in cases if case["name"] == "anchor_bss")
                yield from ({"Checkpoint": checkpoint, "Prompts": setting, **_row(case, bss)} for case in cases)


def _row(case: dict[str, Any], bss: dict[str, Any]) -> dict[str, Any]:
    """All write the same tokens, so a ratio of passes is one of tokens per pass, paired by prompt."""
    return {
        "Method": case["name"],
        "Tokens per pass": Ratio(case["tokens_per_forward"], *case["tokens_per_forward_interval"]),
        "Against BSS": "{:.3f} ({:.3f}-{:.3f})".format(
            *Ratio.of(bss["by_prompt"]["forwards"], case["by_prompt"]["forwards"])
        ),
        "Worst": case["worst_tokens_per_forward"],
        "No progress": f"{case['no_progress_share']:.0%}",
        "Speed-up": Ratio(case["speed_up"], *case["speed_up_interval"]),
        "p50 / p95 / p99, ms": " / ".join(f"{1e3 * seconds:.0f}" for seconds in case["gap_seconds"].values()),
        "Same as `ar`": f"{case['same_as_ar']} of {case['prompts']}",
    }
