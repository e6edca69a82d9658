"""The decode loop, compiled for cards that are not there."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.cards import CARDS
from benchmarks.compiled import compile_loop
from tidar_jax.config.model import GEMMA3_270M, GEMMA4_E2B, MISTRAL_7B, QWEN3_8B

IN_CI, TOO_LONG = pytest.mark.cuda, pytest.mark.exhaustive
ONE_LAYER = dataclasses.replace(QWEN3_8B, layers=1)
FOUR_OF_GEMMA4 = dataclasses.replace(GEMMA4_E2B, layers=4, full_layers=(1, 3), shared_layers=2)


def assert_a_pass_is_one_graph(program):
    for body in program.passes:
        assert [thunk.kind for thunk in body.children] == ["kCommandBuffer"]


def made_anew(program, *shapes):
    """The kernels that write an array of one of these shapes, transposed or not, other than in place."""
    sizes, found = [sorted(shape) for shape in shapes], []
    for computation in re.findall(r"^(?:ENTRY )?%(?!fused_|wrapped_|gemm_|triton_).*?^}", program, re.M | re.S):
        for name, outputs, line in re.findall(r"%(\S+) = (.*?) (?:fusion|copy|custom-call)\((.*)", computation):
            made = [
                sorted(int(n) for n in shape.split(",") if n != "1") for shape in re.findall(r"\[([\d,]+)\]", outputs)
            ]
            if any(shape in sizes for shape in made) and not re.search(
                "scatter|output_to_operand_aliasing", name + line
            ):
                found.append(name)
    return found


@pytest.mark.cuda
def test_the_launches_of_the_8b_programs_that_users_get():
    command = [sys.executable, "-m", "benchmarks.compiled", "--card", "h100", "--json"]
    figures = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert 8 * QWEN3_8B.layers < figures["plain_kernels"] <= 600
    assert figures["plain_kernels"] < figures["drafted_kernels"] <= 750
    assert figures["temporary_bytes"] < 200e6


@TOO_LONG
@pytest.mark.parametrize("drafts", [False, True])
def test_the_8b_loop_on_xla(drafts):
    compiled, passes = program = compile_loop(CARDS["h100"], attention="xla", drafts=drafts)
    memory, text = compiled.memory_analysis(), compiled.as_text()
    assert passes[0].launches(min) <= 750 and passes[-1].launches(max) <= 1600
    assert memory.alias_size_in_bytes >= QWEN3_8B.layers * 2 * 8 * 32768 * 128 * 2
    assert memory.temp_size_in_bytes < 600e6
    assert made_anew(text, (8, 32768, 128), (8, 32, 1024, 128), (4096, 24576 + 16), (4096 + 16, 12288)) == []
    assert max(map(int, re.findall(r"(\d+)\]\S* sort\(", text)), default=0) < QWEN3_8B.vocab_size / 16
    assert_a_pass_is_one_graph(program)


@TOO_LONG
@pytest.mark.parametrize(
    ("shape", "drafts"), [(FOUR_OF_GEMMA4, False), (MISTRAL_7B, True), (GEMMA3_270M, True), (GEMMA4_E2B, True)]
)
def test_families_with_windows_compile_and_copy_no_cache(shape, drafts):
    program = compile_loop(CARDS["h100"], shape, drafts=drafts)
    caches = [[size for size in (each.kv_heads, 32768, each.head_dim) if size > 1] for each in shape.cached_layers]
    found = made_anew(program.compiled.as_text(), *caches)
    assert [name for name in found if not name.startswith("gemm")] == []  # Gemma's scores have its cache's shape
    assert_a_pass_is_one_graph(program)


@pytest.mark.parametrize(
    ("card", "dtype"),
    [
        *(pytest.param(*case, marks=IN_CI) for case in (("h100", None), ("t4", "int8"))),
        *(pytest.param(*case, marks=TOO_LONG) for case in (("h100", "int8"), ("t4", None))),
    ],
)
def test_no_pass_copies_weights_or_the_cache(card, dtype):
    program = compile_loop(CARDS[card], ONE_LAYER, dtype=dtype)
    text, outputs = program.compiled.as_text(), [24576, 24576 + 16, QWEN3_8B.vocab_size]
    assert made_anew(text, (8, 32768, 128), (8, 32, 1024, 128), (4096 + 16, 12288), *((n, 4096) for n in outputs)) == []
    assert made_anew(text, (64, 4096))  # the search does find what a pass makes
    assert_a_pass_is_one_graph(program)
