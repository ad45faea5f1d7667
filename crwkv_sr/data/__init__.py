"""Training and test data: reading, pairing, degrading and packing. Nothing here needs BasicSR."""

from crwkv_sr.data.dataset import RestorationDataset
from crwkv_sr.data.stores import locate, open_lmdb

__all__ = ["RestorationDataset", "locate", "open_lmdb"]
