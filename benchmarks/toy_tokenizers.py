"""Small tokenizers, written as JSON: tokenizers 1.0 has no trainer, and 0.23 cannot read what it saves."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

END = "<end>"
_WORD = r" ?[A-Za-z]+| ?[0-9]+| ?[^ A-Za-z0-9]+| "


def write_numbered_tokenizer(folder: Path, size: int) -> None:
    """It has no end token, so every output has its full length."""
    _write(folder, model={"type": "WordLevel", "vocab": {str(token): token for token in range(size)}, "unk_token": "0"})


def write_bpe_tokenizer(folder: Path, characters: Iterable[str], merges: Sequence[tuple[str, str]] = ()) -> None:
    """Token 0 is `END`."""
    names = dict.fromkeys([END, *characters, *map("".join, merges)])
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    _write(
        folder,
        model={"type": "BPE", "vocab": {name: index for index, name in enumerate(names)}, "merges": merges},
        added_tokens=[{"id": 0, "content": END, "special": True, **flags}],
        pre_tokenizer={"type": "Split", "pattern": {"Regex": _WORD}, "behavior": "Isolated", "invert": False},
        decoder={"type": "Fuse"},
    )


def write_trained_tokenizer(folder: Path, texts: Sequence[str], merge_count: int) -> None:
    """Byte-pair encoding: join the commonest pair of neighbours within a word, over and over."""
    words = Counter(word for text in texts for word in re.findall(_WORD, text))
    splits, merges = {word: list(word) for word in words}, []
    for _ in range(merge_count):
        pairs = Counter[tuple[str, str]]()
        for word, count in words.items():
            for pair in itertools.pairwise(splits[word]):
                pairs[pair] += count
        merges.append(best := max(pairs, key=pairs.__getitem__))
        for split in splits.values():
            for index in range(len(split)):
                if tuple(split[index : index + 2]) == best:
                    split[index : index + 2] = ["".join(best)]
    write_bpe_tokenizer(folder, sorted(set("".join(words))), merges)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}), encoding="utf-8")


def _write(folder: Path, **components: Any) -> None:
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", **components}), encoding="utf-8")
