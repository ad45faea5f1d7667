"""Writing an LMDB that both we and stock BasicSR read.

Version 1: each value is an upright grey or RGB PNG of 8 or 16 bits, and meta_info.txt has a line
`KEY.png (H,W,C) 1` for it. The key is the image's whole name in UTF-8, percent-escaped as in a URL, dots included:
stock BasicSR cuts a key at its first dot and reads only ASCII.

Version 2 is written only where a PNG cannot hold some picture: such a value is a TIFF, and all else is the same.
"""

import os
from pathlib import Path
from urllib.parse import quote_from_bytes

import lmdb

from crwkv_sr.atomic import replacing
from crwkv_sr.data.stores import VERSION_FILE
from crwkv_sr.errors import InputError
from crwkv_sr.images import formats

_BATCH_BYTES = 16 * 2**20


class LmdbWriter:
    """Writes in batches, growing the map as it goes. The result is whole only after `finish`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._environment = lmdb.open(str(path), map_size=2**20, sync=False, lock=False)
        self._lines: dict[str, str] = {}
        self._batch: list[tuple[bytes, bytes]] = []
        self._batch_bytes, self._version = 0, 1

    def __len__(self) -> int:
        return len(self._lines)

    def put(self, name: str, encoded: bytes, shape: tuple[int, ...]) -> None:
        """Add an encoded image of `shape` (H, W, C)."""
        key = quote_from_bytes(os.fsencode(name)).replace(".", "%2E")
        if len(key) > self._environment.max_key_size():
            raise InputError(f"{name}: the name is too long for an LMDB key; shorten it")
        if key in self._lines:
            raise InputError(f"two images would both be stored as '{name}'; rename one")
        self._lines[key] = f"{key}.png ({','.join(map(str, shape))}) 1\n"
        self._batch.append((key.encode(), encoded))
        if formats.by_content(encoded) != "PNG":
            self._version = 2
        self._batch_bytes += len(encoded)
        if self._batch_bytes >= _BATCH_BYTES:
            self._commit()

    def finish(self) -> None:
        """Put everything on disk."""
        self._commit()
        self._environment.sync(True)
        for name, text in (("meta_info.txt", "".join(self._lines.values())), (VERSION_FILE, f"{self._version}\n")):
            with replacing(self.path / name) as file:
                file.write(text.encode())

    def close(self) -> None:
        """Let go of the files."""
        self._environment.close()

    def _commit(self) -> None:
        while self._batch:
            try:
                with self._environment.begin(write=True) as transaction:
                    transaction.cursor().putmulti(self._batch)
                self._batch, self._batch_bytes = [], 0
            except lmdb.MapFullError:
                self._environment.set_mapsize(self._environment.info()["map_size"] * 5 // 4 + 2 * self._batch_bytes)
