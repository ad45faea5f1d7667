"""From a Python function to machine code, through Numba's cache on disk."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

OPTIONS = {"error_model": "numpy", "_nrt": False}
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).digest()


class Code:
    """A function that returns nothing, for one list of Numba's types. It is called as in C, or in Numba's way."""

    def __init__(self, function: Any, arguments: list[Any], *, from_c: bool = False) -> None:
        self.function, self.signature, self._from_c = function, numba.void(*arguments), from_c
        # Numba notices edits to the function's own file only, so a digest of all the kernels goes into the cache's
        # name. So do the types: two processes that added different ones to a shared index at once could swap them.
        self.name = f"{function.__name__}_{hashlib.sha256(_SOURCES + repr(arguments).encode()).hexdigest()[:8]}"
        self._owner: Any = None  # of the code's memory
        self._address = 0

    def address(self) -> int:
        """Of the function, which is compiled now if it has to be."""
        if not self._address:
            self._compile()
        return self._address

    @global_compiler_lock
    def is_ready(self) -> bool:
        """Whether the code is in memory, after a look in the cache."""
        if self._address or (cache := self.cache()) is None:
            return bool(self._address)
        context = cpu_target.target_context
        rtsys.initialize(context)
        try:
            # `load_overload` would first import all that Numba can compile, which takes half as long as torch does.
            found = cache._load_overload(self.signature, context)
        except Exception:  # a file was cut short, and is to be written anew
            with suppress(OSError):
                cache.flush()
            return False
        if found is not None:
            self._adopt(found)
        return found is not None

    @global_compiler_lock
    def cache(self) -> Any:
        """Numba's cache of this code, or None if neither the package's folder nor the user's cache can be written."""
        self.function.__qualname__ = self.name
        try:
            return FunctionCache(self.function)
        except (RuntimeError, OSError):
            return None

    @global_compiler_lock
    def _compile(self) -> None:
        if self.is_ready():
            return
        try:
            compiled = numba.njit(self.signature, cache=self.cache() is not None, **self._options())(self.function)
        except OSError:  # a full disk
            compiled = numba.njit(self.signature, **self._options())(self.function)
        self._adopt(compiled.overloads[self.signature.args])

    def _options(self) -> dict[str, Any]:
        return {**OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": not self._from_c}

    def _adopt(self, compiled: Any) -> None:
        name = compiled.fndesc.llvm_cfunc_wrapper_name if self._from_c else compiled.fndesc.llvm_func_name
        self._owner, self._address = compiled.library, compiled.library.get_pointer_to_function(name)
