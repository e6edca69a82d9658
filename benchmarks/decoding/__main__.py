"""Our speed beside llama.cpp's and transformers', with the contestants taking turns prompt by prompt.

    python -m benchmarks.decoding PROMPTS.jsonl ...             # default settings against plain decoding
    python -m benchmarks.decoding PROMPTS.jsonl --peers         # needs gguf, and llama-server on the PATH
    python -m benchmarks.decoding PROMPTS.jsonl --peers F16 BF16+ngram 'F16 --flash-attn off'
    python -m benchmarks.decoding PROMPTS.jsonl --cases '{"method": "ar"}' '{"rows": 16}'

A case is a JSON object of `generate`'s options, and may name a "model" and a "dtype". A peer is F32, F16, BF16 or Q8_0,
then +ngram or +draft (SmolLM2-135M as the draft model) if it is to draft, then any flags to override its settings.

Decoding is timed from the first token to the last, and prefill up to the first token. `limit` is against the passes a
second that the memory's bandwidth allows with those weights, which only drafting can exceed. `same` counts outputs
equal to the first case's. Quantised weights are compared with quantised ones only.
"""

import argparse
import contextlib
import itertools
import json
import re
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import tidar_jax
from benchmarks.decoding import ours
from benchmarks.decoding.contestant import Contestant, Task, memory_bandwidth
from benchmarks.decoding.report import Lap, Score, chart, report
from tidar_jax.text.files import read_rows
from tidar_jax.text.prompts import prompt_of


def main() -> None:
    flags = parse_flags()
    new_tokens = 1 if flags.prefill else flags.max_new_tokens
    task = Task(flags.model, new_tokens, flags.batch_size, flags.context, flags.prefill)
    cases = flags.cases or usual_cases(task, flags.int8)
    contestants = [ours.contestant(case, task) for case in cases]
    model = ours.load(cases[0].get("model", task.model), cases[0].get("dtype"))
    files = [(Path(name).name, read_prompts(name, model, task.context)[: flags.limit]) for name in flags.files]

    with contextlib.ExitStack() as cleanup:
        if flags.peers is not None:
            from benchmarks.decoding import llama_cpp

            folder = flags.gguf or Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            longest = max(len(prompt) for _, prompts in files for prompt in prompts)
            peers = flags.peers or usual_peers(task, flags.int8)
            contestants += [llama_cpp.contestant(peer, task, longest, folder, cleanup) for peer in peers]
        if flags.transformers is not None:
            from benchmarks.decoding import hugging_face

            contestants += hugging_face.contestants(task, flags.transformers)
        bandwidth = memory_bandwidth()
        print(f"Memory is read at {bandwidth / 1e9:.1f} GB/s.")
        scores = {}
        for name, prompts in files:
            print(f"\n{name}, {len(prompts)} prompts", flush=True)
            scores[name] = race(contestants, prompts, task)
            report(scores[name], task, bandwidth)
    if flags.chart:
        chart(scores, flags.chart)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", help="prompt files, or random:N for 48 prompts of N random tokens")
    parser.add_argument("--model", help="a Hugging Face model, in place of SmolLM2-135M and the bundled drafter")
    parser.add_argument("--int8", action="store_true", help="the usual cases and peers with 8-bit weights")
    parser.add_argument("--cases", nargs="+", type=json.loads)
    parser.add_argument("--peers", nargs="*", help="run llama.cpp: as these peers, or as all the usual ones")
    parser.add_argument("--gguf", type=Path, help="a folder that keeps llama.cpp's model files between runs")
    parser.add_argument("--transformers", nargs="*", help="run it, with torch: as float32, bfloat16+lookup, ... or all")
    parser.add_argument("--chart", type=Path, help="draw our speeds and each peer's best into this picture")
    parser.add_argument("--limit", type=int, help="use only the first prompts of each file")
    parser.add_argument("--context", type=int, default=0, help="put other prompts before each, up to this many tokens")
    parser.add_argument("--prefill", action="store_true", help="time reading the prompts, and not decoding")
    parser.add_argument("--max_new_tokens", type=int, default=128)
    parser.add_argument("--batch_size", type=int, default=1)
    flags = parser.parse_args()
    if flags.batch_size > 1 and (flags.prefill or flags.transformers is not None):
        parser.error("--prefill and --transformers take one prompt at a time")
    if flags.max_new_tokens < 2 and not flags.prefill:
        parser.error("decoding is timed from the first token on, so --max_new_tokens must be at least 2")
    if flags.peers is not None and not shutil.which("llama-server"):
        parser.error("--peers needs llama-server on the PATH; docs/performance.md says how to build it")
    for peer in flags.peers or ():
        if not re.fullmatch(r"(F32|F16|BF16|Q8_0)(\+ngram|\+draft)?( .*)?", peer):
            parser.error(f"there is no peer {peer}; see --help")
    return flags


def usual_cases(task: Task, int8: bool) -> list[dict[str, Any]]:
    cases: list[dict[str, Any]] = [{"method": "ar"}, {}]
    return [case | {"dtype": "int8"} for case in cases] if int8 else cases


def usual_peers(task: Task, int8: bool) -> list[str]:
    drafts = [""] if task.times_prefill else ["", "+ngram"]
    return [kind + draft for kind in (["Q8_0"] if int8 else ["F16", "BF16"]) for draft in drafts]


def read_prompts(name: str, model: tidar_jax.Model, context: int) -> list[list[int]]:
    if name.startswith("random:"):
        return np.random.default_rng(0).integers(model.tokenizer.vocab_size, size=(48, int(name[7:]))).tolist()
    prompts = [model.encode(prompt_of(row)) for row in read_rows(Path(name))]
    earlier = list(itertools.islice(itertools.cycle(itertools.chain(*prompts[::-1])), context))
    return [earlier[: max(0, context - len(prompt))] + prompt for prompt in prompts]


def race(contestants: list[Contestant], prompts: list[list[int]], task: Task) -> list[Score]:
    scores = [Score(contestant, []) for contestant in contestants]
    for seed, start in enumerate(range(0, len(prompts), task.batch_size)):
        batch = prompts[start : start + task.batch_size]
        for contestant, laps in scores:
            time.sleep(0.05)  # the threads of the one before may still be spinning
            laps.append(Lap.of(batch, contestant.generate(batch, seed), task))
    return scores


main()
