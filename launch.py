"""Trains a config: python launch.py --config=configs/ribbon_shift.py --workdir=runs/ribbon"""

import sys

from spma_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
