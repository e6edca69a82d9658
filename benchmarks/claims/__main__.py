"""The tables and the plot of docs/claims.md. All parts but `rates` first train the config's run, unless it is finished.

    python -m benchmarks.claims [PART ...]

It expects the training and evaluation prompts in prompts/, and GSM8K's test.jsonl as prompts/gsm8k_test.jsonl.
"""

import argparse
from pathlib import Path

import tidar_jax
from benchmarks.claims import anchor, conversion, quality
from benchmarks.claims.study import Study
from tidar_jax.config.parsing import train_config
from tidar_jax.evaluation.report import table
from tidar_jax.storage.run import saved_steps

PARTS = {
    part.__name__: part
    for part in (conversion.rates, conversion.training, conversion.block_sizes, quality.quality, anchor.anchor)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="left out, all")
    parser.add_argument("--config", default="configs/smollm2_full.yaml")
    parser.add_argument("--adapter", help="a run or a drafter for the same model; left out, the bundled one")
    parser.add_argument("--prompts", type=Path, default=Path("prompts"))
    parser.add_argument("--output", type=Path, default=Path("runs/claims"))
    parser.add_argument("--new_tokens", type=int, default=32)
    flags = parser.parse_args()
    config = train_config(flags.config)
    files = [flags.prompts / f"{kind}_eval.jsonl" for kind in ("math", "code", "chat")]
    adapter = flags.adapter or config.model
    study = Study(config, adapter, files, flags.prompts / "gsm8k_test.jsonl", flags.output, flags.new_tokens)
    flags.output.mkdir(parents=True, exist_ok=True)
    for name in flags.parts or PARTS:
        if name != "rates" and config.steps not in saved_steps(config.folder):
            tidar_jax.train(config)
        text = table(list(PARTS[name](study)))
        (flags.output / f"{name}.md").write_text(text + "\n", "utf-8")
        print(f"\n{name}\n\n{text}", flush=True)


main()
