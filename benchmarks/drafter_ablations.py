"""Trains a drafter for the same time under each change to a config, and prints its tokens per pass at 8 rows.

    python -m benchmarks.drafter_ablations configs/bundled.yaml held_out.jsonl --seconds 600

The second seed must find the same responses, so give a config without `data.rows_per_file`.
The prompts that judge the runs must be neither training nor evaluation prompts.
"""

import argparse
import dataclasses
import itertools
import json
import timeit
from pathlib import Path
from typing import Any

import jax
import numpy as np

import tidar_jax
from tidar_jax.config.parsing import train_config
from tidar_jax.config.training import EvaluationConfig, TrainConfig
from tidar_jax.data.batches import Batch
from tidar_jax.decoding.requests import tokens_per_forward
from tidar_jax.model.weights import into_stacks
from tidar_jax.training.setup import recipe_for, starting_model, transformer_for
from tidar_jax.training.trainer import train_step

CHANGES: dict[str, dict[str, Any]] = {
    "none": {},
    "no_common_tokens": {"drafter": {"head_vocab": 0}},
    "more_masks": {"objective": {"mask_rows": 640}},
    "best_token_as_target": {"objective": {"teacher_temperature": 0.02}},
    "shallow_blocks": {"objective": {"slot_decay": 0.5}},
    "float32": {"dtype": "float32"},
}


def changed(config: Any, change: dict[str, Any]) -> Any:
    fields = {name: changed(getattr(config, name), x) if isinstance(x, dict) else x for name, x in change.items()}
    return dataclasses.replace(config, **fields)


def seconds_of_a_step(config: TrainConfig) -> float:
    bundle = starting_model(config, "float32")
    recipe = recipe_for(config, transformer_for(config, bundle.config, bundle.drafter))
    state, frozen = recipe.start(into_stacks(bundle.params, bundle.config))
    positions = np.indices((config.batch_size, config.data.sequence_length), np.int32)[1]
    batch = Batch(positions, positions, np.ones_like(positions), positions > 0)

    def step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(train_step(recipe, state, frozen, batch, jax.random.key(0)))

    return min(timeit.repeat(step, number=1, repeat=10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--changes", nargs="+", choices=CHANGES, default=list(CHANGES))
    parser.add_argument("--seconds", type=float, default=600, help="of steps, in each run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--output", type=Path, default=Path("runs/ablations"))
    flags = parser.parse_args()
    prompts = [json.loads(line)["prompt"] for line in flags.prompts.read_text("utf-8").splitlines()]
    base = dataclasses.replace(train_config(flags.config), evaluation=EvaluationConfig(held_out=0))
    steps = {name: round(flags.seconds / seconds_of_a_step(changed(base, CHANGES[name]))) for name in flags.changes}
    for seed, name in itertools.product(flags.seeds, flags.changes):
        run = {"seed": seed, "steps": steps[name], "output_dir": str(flags.output / f"{name}_{seed}")}
        model = tidar_jax.load(tidar_jax.train(changed(base, CHANGES[name] | run)))
        per_pass = tokens_per_forward(model.generate(prompts, rows=8, max_new_tokens=128, batch_size=1))
        print(f"{name:<24}seed {seed}{steps[name]:>6} steps{per_pass:>7.3f} tokens per pass", flush=True)


if __name__ == "__main__":
    main()
