"""RWKV image restoration: CRWKV and OmniRWKVSR as a BasicSR plugin."""
