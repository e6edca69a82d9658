"""The whole decode loop, compiled for a card that is not there."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest
from h100 import on_h100

from tidar_jax.config.decoding import GenerationConfig
from tidar_jax.config.model import DrafterConfig
from tidar_jax.config.shapes import QWEN3_8B
from tidar_jax.decoding.decoder import Decoder
from tidar_jax.decoding.sampling import Sampling
from tidar_jax.decoding.state import idle_state
from tidar_jax.decoding.step import advance
from tidar_jax.model.execution import Execution
from tidar_jax.model.packing import pack
from tidar_jax.model.transformer import Transformer

VOCAB = 151669


def compile_loop(layers, budgets, capacity, dump, attention="mosaic"):
    config = dataclasses.replace(QWEN3_8B, layers=layers)
    model = Transformer(config, DrafterConfig(block_size=8), Execution("gpu", "bfloat16", attention))
    decoder = Decoder(model, VOCAB, (151645,), "adaptive", 8, budgets, plain_drafts=False)

    def build():
        params = Transformer(config, model.drafter).random_params(jax.random.key(0))
        params = pack(jax.tree.map(lambda x: x.astype("bfloat16") if x.ndim == 2 else x, params), model.execution)
        state = idle_state(decoder, Sampling.create(GenerationConfig()), 1, capacity)
        return params, state.with_cache(), jnp.int32(1)

    params, state, passes = on_h100(jax.eval_shape(build))
    return advance.lower(params, state, passes, passes, budgets).compile({"xla_dump_to": str(dump)}), state


def assert_one_graph(dump):
    (thunks,) = dump.glob("*thunk_sequence_after_thunk_passes.txt")
    assert re.findall(r"^\d+: (\w+)", thunks.read_text(), re.MULTILINE) == ["kCommandBuffer"]


@pytest.mark.cuda
def test_the_8b_loop_is_one_graph_that_copies_neither_cache_nor_weights(tmp_path):
    compiled, state = compile_loop(QWEN3_8B.layers, budgets=(1, 64), capacity=32768, dump=tmp_path)
    memory, program = compiled.memory_analysis(), compiled.as_text()
    assert program.count('custom_call_target="mosaic_gpu') == 2 * QWEN3_8B.layers
    assert memory.alias_size_in_bytes >= sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state.cache.layers))
    assert memory.temp_size_in_bytes < 200e6
    assert not re.search(r"bf16\[1,8,32768,128\]\S* copy\(", program)
    assert max(map(int, re.findall(r"(\d+)\]\S* sort\(", program))) < VOCAB / 16
    assert_one_graph(tmp_path)


@pytest.mark.cuda
def test_plain_decoding_is_one_graph_with_few_temporaries(tmp_path):
    compiled, state = compile_loop(layers=2, budgets=(1,), capacity=32768, dump=tmp_path)
    assert compiled.memory_analysis().temp_size_in_bytes < state.cache.layers[0].keys.size
    assert_one_graph(tmp_path)
