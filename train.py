"""The same as `tidar train`. Run with --help for the flags."""

import sys

from tidar_jax.cli.main import run

if __name__ == "__main__":
    sys.exit(run("train", sys.argv[1:]))
