"""Speed and peak memory of preparing and of loading, on corpora of random token ids.

    python benchmarks/loader.py --megabytes 100 1000

Each stage runs in a fresh process. Speeds are per second of CPU time, summed over threads, and so per core.
"""

import argparse
import itertools
import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from rich.progress import Progress

from tidar_jax.config.training import DataConfig, TrainConfig
from tidar_jax.data.dataset import Corpus
from tidar_jax.data.preparation import tokenise
from tidar_jax.storage.hub import local_folder
from tidar_jax.text.tokenizer import Tokenizer
from tidar_jax.text.tokenizer_files import TOKENIZER_FILES

LENGTH, BATCH_SIZE, HOSTS = 4096, 512, 8  # the paper's 2M tokens a step


def write_corpus(path: Path, megabytes: int) -> None:
    """Documents with a median of 600 tokens and a long tail, as on the web."""
    generator = np.random.default_rng(0)
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            tokens = generator.integers(32_000, size=2 + int(generator.lognormal(np.log(600), 1)))
            print(json.dumps({"input_ids": tokens.tolist()}), file=file)


def measure(config: TrainConfig, steps: int) -> str:
    """Opens the corpus, preparing it if need be, and reads one host's share of `steps` batches."""
    tokenizer = Tokenizer(local_folder(config.model, TOKENIZER_FILES))
    started = time.process_time()
    parts = tokenise(config, tokenizer, {}, Progress(disable=True))
    batches = Corpus(config, parts).batches(slice(0, BATCH_SIZE // HOSTS))
    read = sum(np.count_nonzero(batch.segment_ids) for batch in itertools.islice(batches, steps))
    seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    tokens, sequences = (sum(part.summary[name] for part in parts[0]) for name in ("tokens", "sequences"))
    return f"{(read or tokens) / seconds:>14,.0f}{peak:>10.0f}{1 - tokens / sequences / LENGTH:>9.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", nargs="+", type=int, default=[100, 1000])
    parser.add_argument("--steps", type=int, default=700)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    flags = parser.parse_args()
    print(f"{'MB':>6}  {'stage':<8}{'tokens/s':>14}{'peak MiB':>10}{'padding':>9}")
    for megabytes in flags.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(path := Path(folder) / "corpus.jsonl", megabytes)
            data = DataConfig(files=(str(path),), sequence_length=LENGTH)
            config = TrainConfig(output_dir=folder, model=flags.model, data=data, batch_size=BATCH_SIZE)
            for stage, steps in (("prepare", 0), ("load", flags.steps)):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    print(f"{megabytes:>6}  {stage:<8}{process.submit(measure, config, steps).result()}", flush=True)


if __name__ == "__main__":
    main()
