"""T/NFE and tokens/s of decoding settings, interleaved prompt by prompt, beside plain decoding.

    python benchmarks/speed.py PROMPTS.jsonl ... --cases '{"method": "ar"}' '{}' '{"rows": 16}'

A case is a JSON object of `generate`'s options, and may name a "model" and a "dtype". Each speed-up is against the
fastest `ar` case of the same run, and `same` counts the outputs equal to those of the first case.
"""

import argparse
import functools
import json
from pathlib import Path

import tidar_jax
from tidar_jax.text.files import read_rows
from tidar_jax.text.prompts import prompt_of
from tidar_jax.training.evaluation import tokens_per_forward, tokens_per_second

DEFAULT_CASES = [{"method": "ar", "dtype": "float32"}, {"method": "ar"}, {}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--cases", nargs="+", type=json.loads, default=DEFAULT_CASES)
    parser.add_argument("--limit", type=int, help="use only the first prompts of each file")
    parser.add_argument("--max_new_tokens", type=int, default=128)
    parser.add_argument("--batch_size", type=int, default=1, help="above 1, read T/NFE only")
    flags = parser.parse_args()
    cases = flags.cases
    load = functools.cache(lambda model, dtype: tidar_jax.load(model, dtype=dtype))
    common = {"max_new_tokens": flags.max_new_tokens, "batch_size": flags.batch_size}

    for path in flags.files:
        prompts = [prompt_of(row) for row in read_rows(path)][: flags.limit]
        turns = [[prompt] for prompt in prompts] if flags.batch_size == 1 else [prompts]
        results: list[list[tidar_jax.Result]] = [[] for _ in cases]
        for seed, turn in enumerate(turns):
            for case, collected in zip(cases, results, strict=True):
                options = {name: value for name, value in case.items() if name not in ("model", "dtype")}
                collected += load(case.get("model"), case.get("dtype")).generate(turn, seed=seed, **common, **options)

        print(f"\n{path.name}, {len(prompts)} prompts\n{'T/NFE':>6}{'tokens/s':>10}{'speed-up':>10}{'same':>6}  case")
        speeds = [tokens_per_second(collected) for collected in results]
        plain = [speed for speed, case in zip(speeds, cases, strict=True) if case.get("method") == "ar"]
        for case, collected, speed in zip(cases, results, speeds, strict=True):
            same = sum(a.token_ids == b.token_ids for a, b in zip(collected, results[0], strict=True))
            against = f"{speed / max(plain):>10.2f}{same:>6}" if plain else f"{'-':>10}{'-':>6}"
            print(f"{tokens_per_forward(collected):>6.2f}{speed:>10.1f}{against}  {json.dumps(case)}", flush=True)


if __name__ == "__main__":
    main()
