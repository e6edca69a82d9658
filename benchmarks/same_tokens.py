"""Whether each lossless method gives `ar`'s ids on the real model: greedy and sampled, alone and in a batch.

    python -m benchmarks.same_tokens PROMPTS.jsonl ... [--every 12] [--block_size 3]

Everything takes hours on two cores. With `--every N`, default settings still decode every prompt, and each other case
takes every Nth, starting from a different one.
"""

import argparse
import itertools
from pathlib import Path

import tidar_jax
from tidar_jax.text.files import read_rows
from tidar_jax.text.prompts import prompt_of

GRIDS = "tidar", "anchor_bss", "anchor_lw", "unanchored"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--block_size", type=int, help="of the methods with a fixed layout")
    flags = parser.parse_args()
    prompts = [prompt_of(row) for path in flags.files for row in read_rows(path)]
    grids = [{"method": method, "block_size": flags.block_size} for method in GRIDS]
    others = [{"method": "ar", "batch_size": 1}, {"rows": 4, "batch_size": 4}]
    others += [grid | {"batch_size": size} for grid in grids for size in (1, 4)]
    starts, differing = itertools.cycle(range(flags.every)), 0

    def ids(indices: range, **options: object) -> list[list[int]]:
        results = model.generate([prompts[i] for i in indices], seeds=indices, max_new_tokens=256, **options)
        return [result.token_ids for result in results]

    for dtype, temperature in itertools.product((None, "int8"), (0, 1)):
        model, everything = tidar_jax.load(dtype=dtype), range(len(prompts))
        expected = ids(everything, method="ar", batch_size=16, temperature=temperature)
        shares = [(case, everything[next(starts) :: flags.every]) for case in others]
        for case, indices in [({"batch_size": 1}, everything), *shares]:
            actual = ids(indices, temperature=temperature, **case)
            same = sum(tokens == expected[index] for index, tokens in zip(indices, actual, strict=True))
            differing += len(indices) - same
            print(f"{dtype or 'default'}, temperature {temperature}, {case}: {same} of {len(indices)}", flush=True)
    raise SystemExit(f"{differing} outputs differ" if differing else 0)


main()
