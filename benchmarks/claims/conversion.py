"""What the paper's recipe does to a pretrained model, as training goes on."""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

import tidar_jax
from benchmarks.claims.study import MASKS_ALONE, Ratio, Study
from tidar_jax.evaluation.report import COLOURS, panels
from tidar_jax.storage.run import saved_steps
from tidar_jax.text.files import read_rows

_PROMPTS = 16  # of each file
_TEXTS = 32


def rates(study: Study) -> Iterator[dict[str, Any]]:
    """Short runs, judged on held-out responses to training prompts."""
    for rate in (1e-5, 1e-4, 4e-4):
        optimizer = dataclasses.replace(study.config.optimizer, learning_rate=rate, warmup_share=0.1)
        short = {"optimizer": optimizer, "steps": 40, "output_dir": str(study.output / f"rate_{rate}")}
        run = tidar_jax.train(dataclasses.replace(study.config, **short))
        last = json.loads((run / "metrics.jsonl").read_text("utf-8").splitlines()[-1])
        losses = {name: last[f"held_out_{name}"] for name in ("causal_loss", "diffusion_loss", "loss")}
        yield {"Learning rate": f"{rate:g}", **losses}


def training(study: Study) -> Iterator[dict[str, Any]]:
    """The converted model at its last checkpoint and at halves of that, beside the adapter."""
    config, prompts, adapted = study.config, study.prompts(_PROMPTS), study.adapted()
    texts = [(row.fields["question"], row.fields["answer"]) for row in read_rows(study.text)[:_TEXTS]]
    lengths = [len(adapted.tokenizer.encode(answer)) for _, answer in texts]
    before = [adapted.score(*text) for text in texts]

    def row(name: str, model: tidar_jax.Model, scores: list[float]) -> dict[str, Any]:
        results = model.generate(prompts, method="tidar", max_new_tokens=study.new_tokens, **MASKS_ALONE)
        lost = Ratio.of([old - new for old, new in zip(before, scores, strict=True)], lengths)
        return {
            "Checkpoint": name,
            "Tokens per pass": Ratio.per_pass(results),
            "Perplexity": math.exp(-sum(scores) / sum(lengths)),
            "Against the base model's": Ratio(*map(math.exp, lost)),
        }

    yield (adapter := row("adapter", adapted, before))
    saved, curve = saved_steps(config.folder), {}
    for step in (step for step in saved if math.log2(saved[-1] / step).is_integer()):
        model, tokens = study.converted(step), step * config.batch_size * config.data.sequence_length
        yield (figures := row(f"full, {tokens:,} tokens", model, [model.score(*text) for text in texts]))
        curve[tokens] = figures["Tokens per pass"]

    with panels(study.output / "conversion.png", 1, 1, width=5.5) as ((axes,),):
        values, lows, highs = zip(*curve.values(), strict=True)
        axes.plot(list(curve), values, "o-", color=COLOURS[1], label="full")
        axes.fill_between(list(curve), lows, highs, color=COLOURS[1], alpha=0.15, linewidth=0)
        axes.axhline(adapter["Tokens per pass"].value, color=COLOURS[2], linestyle="--", label="adapter, at its end")
        axes.set(xscale="log", xlabel="training tokens", ylabel="tokens per pass", title="From masks alone, K = 4")
        axes.set_xticks(list(curve), [f"{tokens / 1e3:.0f}k" for tokens in curve])
        axes.minorticks_off()
        axes.legend()


def block_sizes(study: Study) -> Iterator[dict[str, Any]]:
    for name, model in study.checkpoints().items():
        for size in (size for size in (2, 4, 8) if size <= model.transformer.drafter.block_size):
            options = MASKS_ALONE | {"block_size": size, "max_new_tokens": study.new_tokens}
            results = model.generate(study.prompts(_PROMPTS), method="tidar", **options)
            yield {"Checkpoint": name, "K": size, "Tokens per pass": Ratio.per_pass(results)}
