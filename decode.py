"""The same as `tidar decode`. Run with --help for the flags."""

import sys

from tidar_jax.cli.main import run

if __name__ == "__main__":
    sys.exit(run("decode", sys.argv[1:]))
