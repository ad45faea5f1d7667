"""`python -m crwkv_sr`, the same as `crwkv-sr`."""

from crwkv_sr.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
