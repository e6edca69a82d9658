"""Seeded random models, layouts, prompts and settings, in each of which drafting must give the ids of `ar`.

python tests/random_cases.py 10000
"""

import collections
import functools
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import tiny

from tidar_jax.api import Model
from tidar_jax.config.decoding import GenerationConfig
from tidar_jax.config.model import DrafterConfig, ModelConfig
from tidar_jax.decoding.state import Sampling
from tidar_jax.model.transformer import Transformer
from tidar_jax.storage.hf_config import model_config
from tidar_jax.text.tokenizer import Tokenizer

CONTEXT = 200
ROUNDING = 1e-4  # of logits near 10, after a few layers in float32


def random_program(seed, family=None):
    """What has to be compiled: a model's shape, its drafter's, and a layout."""
    random = np.random.default_rng([1, seed])

    def pick(*choices):
        return choices[random.integers(len(choices))]

    kv_heads, size = pick(1, 2), pick(2, 3, 4, 6)
    switches = {name: pick(False, True) for name in ("qkv_bias", "out_bias", "mlp_bias", "qk_norm")}
    sizes = pick(16, 24), 32, pick(1, 2, 3), kv_heads * pick(1, 3), kv_heads, pick(4, 16)
    shape = ModelConfig(tiny.ROWS, *sizes, CONTEXT, tied=False, **switches)
    if family:
        shape = model_config(tiny.LLAMA | tiny.WINDOWED[family] | {"sliding_window": pick(3, 9, 40)})
    drafter = DrafterConfig(size, pick("causal", "bidirectional"), pick(0, 0.5), pick(0, 2), head_width=pick(0, 8))
    layouts = [{"rows": pick(12, 16, 40)}, *({"method": method} for method in tiny.METHODS), {"rows": pick(2, 3, 7)}]
    return Transformer(shape, drafter), layouts[seed % len(layouts)] | {"batch_size": pick(1, 1, 3)}


def random_model(transformer, tokenizer, seed):
    """Few tokens are ever likely, or random drafts would seldom be accepted."""
    params, random = tiny.lively_params(transformer, seed), np.random.default_rng([2, seed])
    unlikely = random.permutation(tiny.ROWS)[random.choice([3, 6, 20]) :]
    params["params"]["output"] *= 4
    params["params"]["output"][unlikely] *= 0.1
    return Model(transformer, jax.device_put(params), tokenizer)


def random_request(seed):
    random = np.random.default_rng([3, seed])
    options = {"max_new_tokens": int(random.integers(1, 40)), "seed": seed}
    if seed % 3:
        options["temperature"] = float(random.choice([0.3, 1.0, 2.5]))
    stops = ["".join(random.choice(list(tiny.ALPHABET), size)) for size in (1, 1, 1, 2)]
    extras = {"top_k": 5, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.4, "stop": stops}
    options |= {name: value for name, value in extras.items() if random.random() < 0.3}
    return random.integers(3, tiny.VOCAB, random.integers(1, CONTEXT)).tolist(), options


def check(tokenizer, program, cases, family=None):
    """Returns counts of what happened. Raises unless each output is `ar`'s, or leaves it at a tie."""
    transformer, layout = random_program(program, family)
    counts, model_for = collections.Counter(), functools.cache(functools.partial(random_model, transformer, tokenizer))
    for case in range(1_000_000 * program, 1_000_000 * program + cases):
        model, (prompt, options) = model_for(case // 4), random_request(case)
        others = [random_request(case + number)[0] for number in range(1, layout["batch_size"])]
        plain = model.generate(prompt, method="ar", seeds=[case], **options)
        result = model.generate([prompt, *others], seeds=[case] * (1 + len(others)), **options, **layout)[0]
        if result.token_ids == plain.token_ids:
            assert (result.text, result.finish_reason) == (plain.text, plain.finish_reason), (program, case)
        else:
            assert is_tie(model, plain, result, options), (program, case)
        assert sum(result.tokens_per_pass) == len(result.token_ids), (program, case)
        counts.update(cases=1, ties=result.token_ids != plain.token_ids, accepted=plain.forwards - result.forwards)
    return counts


def is_tie(model, plain, result, options):
    """Whether, where the outputs part, nudging the logits by no more than rounding gives each one's token."""
    pairs = enumerate(zip(plain.token_ids, result.token_ids, strict=False))
    place, tokens = next(((place, {a, b}) for place, (a, b) in pairs if a != b), (0, None))
    before = plain.prompt_token_ids + plain.token_ids[:place]
    logits, seen = tiny.causal_logits(model, before)[-1, : tiny.VOCAB], np.isin(np.arange(tiny.VOCAB), before)
    nudged = logits + ROUNDING * np.random.default_rng(0).uniform(-1, 1, (256, tiny.VOCAB))
    sampler = tiny.sampler(Sampling.create(GenerationConfig(**options)), options["seed"])
    chosen = jax.jit(jax.vmap(lambda logits: sampler.choose(logits, seen, len(before))))(nudged)
    return bool(tokens) and tokens <= set(chosen.tolist())


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    programs, total = 56, collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        tiny.write_tokenizer(Path(folder))
        for program in range(programs):
            family = [None, *tiny.WINDOWED][program // 7 % 4]
            total.update(check(Tokenizer(Path(folder)), program, -(-int(sys.argv[1]) // programs), family))
            print(program, dict(total), flush=True)
            jax.clear_caches()
