"""Jobs that have a size, in the Python API. Each gets ready, compiling what it needs, and returns what to time."""

import collections
import dataclasses
import functools
import gzip
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow
import pyarrow.parquet
from array_record.python.array_record_module import ArrayRecordWriter

import tidar_jax
from benchmarks.gpu_stages.models import random_params
from benchmarks.toy_tokenizers import write_numbered_tokenizer
from tidar_jax.config.model import QWEN2_5_1_5B
from tidar_jax.data.sources import arithmetic_problems
from tidar_jax.model.families.llama import Llama
from tidar_jax.storage.export import exported_config
from tidar_jax.storage.pretrained import Bundle, write_weights
from tidar_jax.text.files import stream_rows
from tidar_jax.text.tokenizer import Tokenizer

Run = Callable[[], Any]
Jobs = dict[str, tuple[Callable[[int, Path], Run], tuple[int, ...]]]  # by name, with their sizes

load = functools.cache(lambda: tidar_jax.load())


def endless(model: "tidar_jax.Model") -> "tidar_jax.Model":
    model.tokenizer.eos_ids = ()
    return model


def prompt_tokens(size: int, _: Path) -> Run:
    model = load()
    prompt = model.tokenizer.encode(" ".join(arithmetic_problems(400, seed=5)))[:size]
    next(model.updates([prompt[:1], prompt], max_new_tokens=16, batch_size=1))  # compiles for the longer of the two
    return lambda: model.generate(prompt, max_new_tokens=16)


def prompt_count(size: int, _: Path) -> Run:
    model, generator = load(), random.Random(0)
    texts = [
        " ".join(arithmetic_problems(4, seed))[: int(generator.lognormvariate(3.5, 1)) + 1] for seed in range(size)
    ]
    next(model.updates(texts, max_new_tokens=4))
    return lambda: model.generate(texts, max_new_tokens=4)


def new_tokens(size: int, _: Path) -> Run:
    model, options = endless(load()), {"max_new_tokens": size, "temperature": 0.8, "top_p": 0.9, "seed": 0}
    next(model.stream("Tell me a long story about a lighthouse.", **options))
    return lambda: list(model.stream("Tell me a long story about a lighthouse.", **options))


def chat_turns(size: int, _: Path) -> Run:
    def talk() -> None:
        chat = load().chat(max_new_tokens=16)
        for text in arithmetic_problems(size, seed=6):
            chat.send(text)

    return after_one_call(talk)


def scored_tokens(size: int, _: Path) -> Run:
    tokens = load().tokenizer.encode(" ".join(arithmetic_problems(100, seed=11)))[:size]
    return after_one_call(lambda: load().score("Write some sums.", tokens))


def answers(size: int, _: Path) -> Run:
    options = {"n": size, "temperature": 1.0, "seed": 0, "logprobs": True, "max_new_tokens": 16}
    return after_one_call(lambda: endless(load()).generate("Name a fruit.", **options))


def engine_requests(size: int, _: Path) -> Run:
    (engine := load().engine(256, elastic=True, batch_size=4)).warm_up()

    def run() -> None:
        for text in arithmetic_problems(size, seed=12):
            engine.submit(text, max_new_tokens=8)
        while len(engine):
            engine.step()

    return run


def rollout_tokens(size: int, _: Path) -> Run:
    model, prompts = endless(load()), np.arange(100, 132).reshape(4, 8)
    rollout = jax.jit(model.rollout_function(max_new_tokens=size, temperature=1.0))
    return after_one_call(lambda: jax.block_until_ready(rollout(model.params, prompts, prompts > 0, jax.random.key(0))))


def notebook_tokens(size: int, _: Path) -> Run:
    """As the first notebook streams."""
    model, options = endless(load()), {"max_new_tokens": size, "passes": 1, "method": "ar"}
    next(model.updates(["Tell me a long story."], **options))

    def run() -> None:
        pieces = []
        for update in model.updates(["Tell me a long story."], **options):
            pieces.append(update.text)
            if len(pieces) % (1 + len(pieces) // 128) == 0:
                tidar_jax.passes_html(pieces, "")

    return run


def after_one_call(run: Run) -> Run:
    run()
    return run


def export_layers(size: int, folder: Path) -> Run:
    """Layers of Qwen2.5-1.5B, which has 28, with random weights."""
    _write_model(folder / "model", size)
    return lambda: tidar_jax.export(folder / "model", folder / "export")


def decode_layers(size: int, folder: Path) -> Run:
    _write_model(folder / "model", size)
    model = tidar_jax.load(folder / "model")
    model.generate([1], max_new_tokens=1)
    return lambda: model.generate(list(range(20)), max_new_tokens=32)


def _write_model(folder: Path, layers: int) -> None:
    shape = dataclasses.replace(QWEN2_5_1_5B, layers=layers)
    folder.mkdir()
    write_numbered_tokenizer(folder, shape.vocab_size)
    bundle = Bundle(shape, random_params(shape, None, "bfloat16"), Tokenizer(folder))
    (folder / "config.json").write_text(json.dumps(exported_config(bundle)))
    write_weights(folder, shape, bundle.params["params"], Llama())


def read_rows(kind: str, size: int, folder: Path) -> Run:
    write_rows(path := folder / f"rows.{kind}", size)
    return lambda: collections.deque(stream_rows(path), 0)


def write_rows(path: Path, size: int) -> None:
    rows = [{"text": text} for text in arithmetic_problems(1000, seed=7)] * (size // 1000)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=10_000)
    elif path.suffix == ".array_record":
        writer = ArrayRecordWriter(str(path), "group_size:1")
        for row in rows:
            writer.write(json.dumps(row).encode())
        writer.close()
    else:
        with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
            if path.suffix == ".json":
                json.dump(rows, file)
            else:
                file.writelines((row["text"] if path.suffix == ".txt" else json.dumps(row)) + "\n" for row in rows)


JOBS: Jobs = {
    "prompt_tokens": (prompt_tokens, (1, 800, 8000)),
    "prompt_count": (prompt_count, (1, 100, 1000)),
    "new_tokens": (new_tokens, (200, 2000)),
    "chat_turns": (chat_turns, (3, 30)),
    "scored_tokens": (scored_tokens, (200, 2000)),
    "answers": (answers, (8, 80)),
    "engine_requests": (engine_requests, (8, 80)),
    "rollout_tokens": (rollout_tokens, (16, 160)),
    "notebook_tokens": (notebook_tokens, (200, 2000)),
    "decode_layers": (decode_layers, (3, 28)),
    "export_layers": (export_layers, (3, 28)),
    **{
        f"read_{kind}": (functools.partial(read_rows, kind), (30_000, 300_000))
        for kind in ("jsonl", "jsonl.gz", "json", "txt", "parquet", "array_record")
    },
}
