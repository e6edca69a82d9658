"""A step of the `full` recipe on SmolLM2, beside the same objective in PyTorch with a dense mask. Needs transformers.

    python benchmarks/training_step.py --length 1024

Both start from the same weights, tokens and blocks, and take clipped AdamW steps. In float32 the losses must agree.
We are also timed in int16, our default on x86. On a CPU with bfloat16 arithmetic, PyTorch's autocast may be faster.
"""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Iterator

import jax
import numpy as np
import torch
import transformers

from tidar_jax.config.parsing import train_config
from tidar_jax.data.batches import Batch
from tidar_jax.model.weights import into_stacks
from tidar_jax.training.masking import Examples
from tidar_jax.training.setup import recipe_for, starting_model, transformer_for
from tidar_jax.training.trainer import train_step

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytorch_steps(mask_vectors: np.ndarray, each_steps: list[Examples], rates: list[float]) -> Iterator[float]:
    """The paper's doubled sequence through transformers' model, with its default attention (SDPA)."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    vectors = torch.nn.Parameter(torch.tensor(mask_vectors))
    weights = [*model.parameters(), vectors]
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.95), weight_decay=0, fused=True)
    for examples, rate in zip(each_steps, rates, strict=True):
        batch, masks, length = examples.batch, examples.masks, examples.batch.tokens.shape[1]
        causal, context, own = np.tri(length, dtype=bool), masks.past.dense(length)[0], masks.new.dense(length)[0]
        visible = torch.tensor(np.block([[causal, np.zeros_like(causal)], [np.asarray(context), np.asarray(own)]]))
        tokens, slots = torch.tensor(batch.tokens).long(), torch.tensor(masks.slots).long()
        logits = model(
            inputs_embeds=torch.cat([model.get_input_embeddings()(tokens), vectors[slots]], 1),
            position_ids=torch.tensor(np.hstack([batch.positions, masks.positions])).long(),
            attention_mask=visible[None, None],
            use_cache=False,
        ).logits[0]
        labels = torch.cat([tokens[0].roll(-1), tokens[0, torch.tensor(masks.index[0]).long()]])
        shares = torch.tensor(np.hstack([examples.causal_weight[0], examples.mask_weight[0]])) / 2
        loss = (shares * torch.nn.functional.cross_entropy(logits, labels, reduction="none")).sum()
        del logits
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def timed(name: str, steps: Iterator[float]) -> tuple[float, list[float]]:
    """The median seconds of all steps but the first, which compiles or warms up, and every loss."""
    losses, times = [], [time.perf_counter()]
    for loss in steps:
        losses.append(loss)
        times.append(time.perf_counter())
    seconds = np.diff(times)[1:]
    print(f"{name:<10} seconds {seconds.round(2)}  losses {np.round(losses, 4)}", flush=True)
    return statistics.median(seconds), losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=3)
    flags = parser.parse_args()
    data = {"arithmetic_problems": 1, "sequence_length": flags.length}
    config = train_config({"model": MODEL, "recipe": "full", "data": data, "dtype": "float32", "steps": flags.steps})
    bundle, key = starting_model(config, "float32"), jax.random.key(0)
    model = transformer_for(config, bundle.config, bundle.drafter)
    recipe = recipe_for(config, model)
    positions = np.arange(flags.length, dtype=np.int32)[None]
    tokens = np.random.default_rng(0).integers(bundle.config.vocab_size, size=positions.shape, dtype=np.int32)
    batch = Batch(tokens, positions, np.ones_like(tokens), positions > 0)

    def our_steps(dtype: str) -> Iterator[float]:
        chosen = dataclasses.replace(config, dtype=dtype)
        recipe = recipe_for(chosen, transformer_for(chosen, bundle.config, bundle.drafter))
        state, frozen = recipe.start(into_stacks(starting_model(chosen, "float32").params, bundle.config))
        for _ in range(flags.steps):
            state, metrics = jax.block_until_ready(train_step(recipe, state, frozen, batch, key))
            yield float(metrics["loss"])

    steps = range(flags.steps)
    each_steps = [
        jax.device_get(jax.jit(recipe.loss.examples, static_argnums=0)(recipe.model, batch, jax.random.fold_in(key, n)))
        for n in steps
    ]
    rates, mask_vectors = (
        [float(recipe.optimizer.schedule(n)) for n in steps],
        np.asarray(bundle.params["drafter"]["masks"]),
    )
    ours = {dtype: timed(dtype, our_steps(dtype)) for dtype in ("float32", "int16")}
    theirs, their_losses = timed("PyTorch", pytorch_steps(mask_vectors, each_steps, rates))
    np.testing.assert_allclose(ours["float32"][1], their_losses, rtol=1e-3)
    for dtype, (seconds, _) in ours.items():
        print(f"{flags.length} tokens, {dtype}: {seconds:.2f} s against {theirs:.2f} s, {theirs / seconds:.2f}x")


if __name__ == "__main__":
    main()
