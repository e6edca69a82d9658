"""The kernels against their references: the tests marked `gpu`."""

import os
from pathlib import Path

import pytest

from benchmarks.gpu_stages.bench import Bench, allow_triton_3_6


def kernel(bench: Bench, name: str) -> None:
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")  # tuning the references takes ten times the checks
    bench.start_jax()
    allow_triton_3_6()

    class Recorder:
        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            test = report.nodeid.partition("::")[2]
            if not report.passed:  # a skipped kernel has not been checked
                bench.record(test=test, error=report.longreprtext[-1000:])
            elif report.when == "call":
                bench.record(test=test, passed=True)

    tests = Path(__file__).resolve().parents[2] / "tests" / "ops"
    files = ["test_attention.py", *bench.size(["test_hopper.py", "test_same_bits.py"], [])]
    chosen = bench.size(
        ["-m", "gpu", "-k", "triton" if name == "triton" else "not triton"], ["-k", "test_scores and xla"]
    )
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # whatever else the machine has installed
    options = ["--noconftest", "--tb=short", "-sq", "-o", "addopts=", "-p", "no:cacheprovider"]
    if code := pytest.main([*(str(tests / file) for file in files), *chosen, *options], [Recorder()]):
        raise RuntimeError(f"pytest ended with {code!r}")
