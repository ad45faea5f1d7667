"""`python -m crwkv_sr.train`: the same as `crwkv-sr train`, in the form that torchrun takes."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
