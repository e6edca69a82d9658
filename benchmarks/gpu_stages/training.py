"""How well a train step uses the card, and the speed-up of a model trained on it."""

import dataclasses
import json
import tempfile
from pathlib import Path

import jax
import numpy as np

import tidar_jax
from benchmarks.gpu_stages import models
from benchmarks.gpu_stages.bench import Bench, allow_triton_3_6
from benchmarks.toy_tokenizers import write_trained_tokenizer
from tidar_jax.config.training import DataConfig, DrafterChoices, EvaluationConfig, OptimizerConfig, TrainConfig
from tidar_jax.data.batches import Batch
from tidar_jax.data.sources import arithmetic_problems
from tidar_jax.decoding.requests import tokens_per_forward, tokens_per_second
from tidar_jax.model.weights import into_stacks
from tidar_jax.training.metrics import peak_teraflops
from tidar_jax.training.setup import recipe_for, transformer_for
from tidar_jax.training.trainer import train_step


def utilization(bench: Bench) -> None:
    """The paper's recipe at the 1.5B shape, on random tokens with one document a sequence."""
    bench.start_jax()
    _, length, block_size = bench.training_attention.values()
    data = DataConfig(arithmetic_problems=1, sequence_length=length)  # which is never read
    config = TrainConfig(model="none", drafter=DrafterChoices(block_size), data=data, **_recipe(bench))
    for batch_size, remat in bench.size([(4, True), (1, False)], [(1, True)]):
        with bench.case(batch=batch_size, length=length, remat=remat) as figures:
            figures |= _time_steps(bench, dataclasses.replace(config, batch_size=batch_size, remat=remat))


def _time_steps(bench: Bench, config: TrainConfig) -> dict[str, float | None]:
    shape, drafter = bench.shape("1.5B"), config.drafter.over(config.default_drafter)
    recipe = recipe_for(config, transformer_for(config, shape, drafter))
    state, frozen = recipe.start(into_stacks(models.random_params(shape, drafter, "float32"), shape))
    size = config.batch_size, config.data.sequence_length
    tokens = np.random.default_rng(0).integers(shape.vocab_size, size=size, dtype=np.int32)
    positions = np.indices(size, np.int32)[1]
    batch, key, metrics = (
        jax.device_put(Batch(tokens, positions, np.ones_like(tokens), positions > 0)),
        jax.random.key(0),
        {},
    )

    def step() -> dict[str, jax.Array]:
        nonlocal state, metrics
        state, metrics = train_step(recipe, state, frozen, batch, key)
        return metrics

    milliseconds = bench.milliseconds(step, jax.block_until_ready, calls=2)
    if not np.isfinite(metrics["gradient_norm"]):
        raise ValueError("the gradient is not finite")
    teraflops, peak = float(metrics["flops"]) / milliseconds / 1e9, peak_teraflops(jax.devices()[0].device_kind)
    return {"milliseconds": milliseconds, "teraflops": teraflops, "mfu": peak and teraflops / peak}


def speed_up(bench: Bench) -> None:
    """A small model learns templated word problems from scratch, and finishes some that it has not seen.

    Such text is far easier to draft than real text: the figure that carries over is speed-up / T/NFE.
    """
    bench.start_jax()
    allow_triton_3_6()
    texts = arithmetic_problems(bench.size(80_000, 80), seed=0)
    unseen = sorted(set(arithmetic_problems(bench.size(40, 2), seed=1)) - set(texts))
    with tempfile.TemporaryDirectory() as name:
        folder, shape = Path(name), bench.shape("135M")
        write_trained_tokenizer(folder, texts[:10_000], merge_count=bench.size(255, 43))
        (folder / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), "utf-8")
        config = TrainConfig(
            output_dir=str(folder / "run"),
            model=name,
            architecture=shape,
            drafter=DrafterChoices(bench.size(8, 2), "causal", drop_first=0.5),
            data=DataConfig(files=(str(folder / "texts.jsonl"),), sequence_length=bench.size(1024, 64)),
            optimizer=OptimizerConfig(learning_rate=6e-4, final_share=0.1, warmup_share=0.1),
            evaluation=EvaluationConfig(held_out=0, prompts=0),
            steps=bench.size(800, 2),
            batch_size=bench.size(8, 1),
            log_every=100,
            save_every=1000,
            **_recipe(bench),
        )
        run = tidar_jax.train(config)
        last = json.loads((run / "metrics.jsonl").read_text("utf-8").splitlines()[-1])
        bench.record(steps=last["step"], causal_loss=last["causal_loss"], diffusion_loss=last["diffusion_loss"])
        model = tidar_jax.load(run, dtype=bench.dtype, attention=bench.attention)

        prompts = [" ".join(text.split()[:6]) for text in unseen]
        plain = None
        for method in bench.size(["ar", "adaptive", "tidar"], ["ar", "adaptive"]):
            with bench.case(method=method, prompts=len(prompts)) as figures:
                results = model.generate(prompts, method=method, raw=True, batch_size=1, max_new_tokens=256)
                plain = plain or results
                speed, per_pass = tokens_per_second(results), tokens_per_forward(results)
                gain = speed / tokens_per_second(plain)
                figures |= {"tokens_per_second": speed, "t_nfe": per_pass, "speed_up": gain, "ratio": gain / per_pass}
                figures["same_as_ar"] = sum(a.token_ids == b.token_ids for a, b in zip(results, plain, strict=True))


def _recipe(bench: Bench) -> dict[str, str]:
    """A card that decodes with Triton trains with XLA."""
    return {
        "recipe": "full",
        "dtype": bench.dtype,
        "attention": "xla" if bench.attention == "triton" else bench.attention,
    }
