"""Two tasks that a tiny model learns in a minute. The prompt gives some letters a digit each, and the answer keeps a
running total. An answer is right only if all of it is.

    sum       k3 c2 q1?    k: 0+3=3; c: 3+2=5; q: 5+1=6; sum 6
    modular   k3 c8 q5?    k: 0+3=3; c: 3+8=1; q: 1+5=6; sum 6
"""

import json
import random
import string
import zlib
from pathlib import Path

from benchmarks.toy_tokenizers import write_bpe_tokenizer

_LETTERS = "abcdefghijkl"


def problems(task: str, count: int, split: str) -> list[dict[str, str]]:
    """A checksum says which split a prompt belongs to, so no test prompt is ever trained on."""
    generator, rows = random.Random(split), []
    while len(rows) < count:
        letters = generator.sample(_LETTERS, generator.randint(3, 5))
        digits = [generator.randrange(10 if task == "modular" else 5) for _ in letters]
        prompt = " ".join(f"{letter}{digit}" for letter, digit in zip(letters, digits, strict=True)) + "?"
        if task == "modular":
            is_test = sum(7**place * digit for place, digit in enumerate(digits)) % 11 == 1
        else:  # it has too few lists of digits to hold any back
            is_test = zlib.crc32(prompt.encode()) % 10 == 0
        if is_test == (split == "test") and (task == "modular" or sum(digits) < 10):
            steps, total = [], 0
            for letter, digit in zip(letters, digits, strict=True):
                steps.append(f"{letter}: {total}+{digit}={(total := (total + digit) % 10)}; ")
            rows.append({"prompt": prompt, "completion": f"{''.join(steps)}sum {total}"})
    return rows


def write(task: str, folder: Path) -> None:
    """The training rows, and a tokenizer with a token for each character."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in problems(task, 20_000, "train")))
    write_bpe_tokenizer(folder, f"{_LETTERS}{string.digits}sum :;+=?")
    (folder / "config.json").write_text(json.dumps({"eos_token_id": 0}))
