"""Right answers and tokens per pass, when the causal rows are trusted and when the masks are."""

from collections.abc import Iterator
from typing import Any

from benchmarks.claims.study import MASKS_ALONE, Ratio, Study
from benchmarks.claims.task import questions
from tidar_jax.config.decoding import GenerationConfig, Rule
from tidar_jax.evaluation.unverified import decode_unverified

_QUESTIONS, _NEW_TOKENS = 96, 12
_METHODS = {
    **{name: {"method": name, **MASKS_ALONE} for name in ("unanchored", "anchor_bss", "anchor_lw")},
    **{f"tidar, beta {beta}": {"method": "tidar", "beta": beta, **MASKS_ALONE} for beta in (1, 0.5, 0)},
}
_RULES = {"unverified, above 0.9": Rule(threshold=0.9), "unverified, 2 a pass": Rule("left_to_right", tokens=2)}


def quality(study: Study) -> Iterator[dict[str, Any]]:
    asked = questions(_QUESTIONS)
    for checkpoint, model in study.checkpoints().items():
        prompts = [model.encode(question.prompt) for question in asked]
        methods = {"ar": {"method": "ar"}, **_METHODS}
        answers = {name: model.generate(prompts, max_new_tokens=_NEW_TOKENS, **how) for name, how in methods.items()}
        if checkpoint == "full":  # an adapter's masks never learn to stand beside tokens
            config = GenerationConfig(max_new_tokens=_NEW_TOKENS, block_size=MASKS_ALONE["block_size"])
            answers |= {name: decode_unverified(model, prompts, rule, config) for name, rule in _RULES.items()}
        for name, results in answers.items():
            solved = [question.is_solved_by(result.text) for question, result in zip(asked, results, strict=True)]
            yield {
                "Checkpoint": checkpoint,
                "Decoding": name,
                "Solved": Ratio.of(solved, [1] * len(solved)),
                "Tokens per pass": Ratio.per_pass(results),
                "Same as `ar`": sum(a.token_ids == b.token_ids for a, b in zip(results, answers["ar"], strict=True)),
            }
