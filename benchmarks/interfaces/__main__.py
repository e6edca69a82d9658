"""Each interface at a usual size and at ten times it, and what streaming, sampling and repeated calls add. Linux only.

    python -m benchmarks.interfaces [NAME ...]

Compilation is left out. Each size has a fresh process, and its memory is that process's peak while the clock ran.
"""

import argparse
import ctypes
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.interfaces.commands import COMMANDS
from benchmarks.interfaces.features import FEATURES
from benchmarks.interfaces.overheads import OVERHEADS
from benchmarks.interfaces.sizes import JOBS

SIZED, COMPARED = JOBS | COMMANDS, OVERHEADS | FEATURES


def measure(name: str, size: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        run = SIZED[name][0](size, Path(folder))
        ctypes.CDLL(None).malloc_trim(0)  # what the compiler has freed
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        started = time.perf_counter()
        run()
        seconds = time.perf_counter() - started
        peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return f"{size:,}: {seconds:.2f} s, {peak / 1e9:.2f} GB"


def in_fresh_process(function: Callable[..., str], *arguments: object) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    os.environ["HF_DATASETS_OFFLINE"] = "1"  # or reading a local file reports it to the library's makers
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join([*SIZED, *COMPARED]))
    for name in parser.parse_args().names or [*SIZED, *COMPARED]:
        calls = [(COMPARED[name],)] if name in COMPARED else [(measure, name, size) for size in SIZED[name][1]]
        print(name, *(in_fresh_process(*call) for call in calls), sep=" | ", flush=True)


main()
