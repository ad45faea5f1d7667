"""Folders and LMDBs behind one interface: named, encoded images."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote_to_bytes

import lmdb

from crwkv_sr import images
from crwkv_sr.errors import InputError

LMDB_VERSIONS = (b"1", b"2")  # writing.py says what they hold
VERSION_FILE = "crwkv_sr_version.txt"

_environments: dict[tuple[int, int], lmdb.Environment] = {}
_opening = threading.Lock()


def locate(path: str | os.PathLike[str]) -> Path:
    """Return where a path from an option file points: `datasets/...` lies under $CRWKV_SR_DATA, if that is set."""
    given, root = Path(path).expanduser(), os.environ.get("CRWKV_SR_DATA")
    return Path(root, *given.parts[1:]).expanduser() if root and given.parts[:1] == ("datasets",) else given


def open_lmdb(path: str | os.PathLike[str]) -> lmdb.Environment:
    """Return this process's one read-only handle on an LMDB.

    lmdb refuses a second, also in a forked worker. With no lock table, the inherited one is safe to use there.
    """
    try:
        status = Path(path, "data.mdb").stat()
        key = status.st_dev, status.st_ino
        with _opening:
            if key not in _environments:
                environment = lmdb.open(os.fspath(path), readonly=True, lock=False, readahead=False)
                # Reading past the end of a mapped file would kill the process with a bus error.
                if status.st_size < (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]:
                    environment.close()
                    raise lmdb.Error("data.mdb is truncated")
                _environments[key] = environment
            return _environments[key]
    except (OSError, lmdb.Error) as error:
        raise InputError(f"{path}: not a readable LMDB ({error})") from None


class Folder:
    """The images anywhere under a folder, named by their path below it without the suffix."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._files: dict[str, str] = {}
        for path in images.find_images(root):
            name = path.relative_to(root).with_suffix("").as_posix()
            if name in self._files:
                raise InputError(f"{self._files[name]} and {path} differ only in their suffix; rename one")
            self._files[name] = str(path)
        self.names = list(self._files)

    def describe(self, name: str) -> str:
        """Return the path to show for an image."""
        return self._files[name]

    def read(self, name: str) -> bytes:
        """Return the encoded image."""
        return images.read_bytes(self._files[name])


class Lmdb:
    """An LMDB of encoded images, ours or stock BasicSR's, named by their keys."""

    def __init__(self, root: Path) -> None:
        self.root = root
        marker = root / VERSION_FILE
        if marker.exists() and images.read_bytes(marker).strip() not in LMDB_VERSIONS:
            raise InputError(f"{root}: written by a newer crwkv_sr; upgrade to read it")
        # The keys are the truth. meta_info.txt, which stock BasicSR cuts at the first dot, is not needed.
        unescape = unquote_to_bytes if marker.exists() else bytes
        with self._reading() as transaction:
            keys = map(bytes, transaction.cursor().iternext(values=False))
            self._keys = {os.fsdecode(unescape(key)): key for key in keys}
        self.names = list(self._keys)

    def describe(self, name: str) -> str:
        """Return the path to show for an image."""
        return f"{self.root}/{name}.png"

    def read(self, name: str) -> bytes:
        """Return the encoded image."""
        with self._reading() as transaction:
            return bytes(transaction.get(self._keys[name], b""))

    @contextmanager
    def _reading(self) -> Iterator[lmdb.Transaction]:
        try:
            with open_lmdb(self.root).begin() as transaction:
                yield transaction
        except lmdb.Error as error:
            raise InputError(f"{self.root}: a damaged LMDB ({error})") from None


Store = Folder | Lmdb


def open_store(root: Path) -> Store:
    """Return the images at `root`, of which there must be some."""
    store = Lmdb(root) if (root / "data.mdb").exists() else Folder(root)
    if not store.names:
        inside = ", ".join(sorted(path.name for path in root.glob("*.lmdb")))
        raise InputError(f"{root}: holds no images" + (f"; name one of its LMDBs ({inside})" if inside else ""))
    return store
