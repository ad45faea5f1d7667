"""`python -m crwkv_sr.test`: the same as `crwkv-sr test`, in the form that torchrun takes."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
