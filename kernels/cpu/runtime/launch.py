"""Declares kernels, and runs their tasks on torch's own threads.

Numba's `parallel=True` is not used: it compiles slowly, and its second pool of threads would spin against torch's.
"""

from __future__ import annotations

import ctypes
import os
import threading
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from . import deferring
from .compiling import OPTIONS, Code
from .parameters import Parameters
from .simd import LANES

_Function = TypeVar("_Function", bound=Callable[..., Any])

_MOST_WORDS = 80  # of a kernel's arguments
# The 64-bit words of a job. After these come the arguments, then a 1 for each that is an offset into scratch memory,
# and then a count of batches taken from each thread's share.
_KERNEL, _TASKS, _BATCH, _SCRATCH, _SCRATCH_BYTES, _THREADS, _THREAD_NUMBER, _NEXT_THREAD, _ARGUMENTS = range(9)
_IN_SCRATCH = _ARGUMENTS + _MOST_WORDS
_TAKEN = _IN_SCRATCH + _MOST_WORDS
_BATCHES_PER_THREAD = 8  # enough to even out the load; few, so that each thread goes through memory in long runs
_caller = threading.local()

# Symbols are looked up through torch's extension module, which finds the very OpenMP runtime that torch uses.
_torch = ctypes.CDLL(torch._C.__file__)
_openmp = getattr(_torch, "GOMP_parallel", None)
_thread_number = ctypes.cast(_torch.omp_get_thread_num, ctypes.c_void_p).value if _openmp else 0


def _leave_openmp() -> None:
    """A forked child inherits OpenMP's pool without its threads, and would wait for them for ever."""
    global _openmp
    _openmp = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_openmp)


class Task(NamedTuple):
    """A kernel's first argument: which of the job's tasks it is to do."""

    number: int
    total: int


def inline(function: _Function) -> _Function:
    """Marks a small function that kernels call."""
    return register_jitable(forceinline=True, no_cfunc_wrapper=True, **OPTIONS)(function)


def subroutine(function: _Function) -> _Function:
    """Marks a larger function that kernels call."""
    return register_jitable(no_cfunc_wrapper=True, **OPTIONS)(function)


@intrinsic
def _take(_: Any, job: Any, counter: Any) -> Any:
    """Atomic `job[counter]++`."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.atomic_rmw("add", b.gep(args[0], [args[1]]), args[1].type(1), "monotonic")

    return types.int64(job, types.int64), generate


@intrinsic
def _call(_: Any, job: Any, task: Any, scratch: Any) -> Any:
    """Calls the job's kernel as Numba would: room for a result and for an exception, and then all records' fields.

    Every argument is a 64-bit word, and a function ignores those that it does not take.
    """

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        job, task, scratch = args
        words = [b.load(cgutils.gep(b, job, i)) for i in range(_TAKEN)]
        pairs = zip(words[_ARGUMENTS:_IN_SCRATCH], words[_IN_SCRATCH:], strict=True)
        arguments = [cgutils.alloca_once(b, task.type), cgutils.alloca_once(b, task.type), task, words[_TASKS]]
        arguments += [b.add(word, b.mul(in_scratch, scratch)) for word, in_scratch in pairs]
        kind = ir.FunctionType(ir.IntType(32), [word.type for word in arguments])
        b.call(b.inttoptr(words[_KERNEL], kind.as_pointer()), arguments)

    return types.void(job, types.int64, types.int64), generate


@intrinsic
def _ask(_: Any, function: Any) -> Any:
    """Calls the C function `int f(void)` at an address."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.call(b.inttoptr(args[0], ir.FunctionType(ir.IntType(32), []).as_pointer()), [])

    return types.int32(types.int64), generate


@intrinsic
def _swap_float_mode(_: Any, mode: Any) -> Any:
    """Sets x86's floating-point control word and returns the old one. Elsewhere denormals are not slow."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        if not b.module.triple.startswith("x86_64"):
            return args[0]
        old, new = cgutils.alloca_once(b, args[0].type), cgutils.alloca_once_value(b, args[0])
        for name, slot in ("stmxcsr", old), ("ldmxcsr", new):
            kind = ir.FunctionType(ir.VoidType(), [slot.type])
            b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.x86.sse.{name}"), [slot])
        return b.load(old)

    return types.int32(types.int32), generate


def _work(job: Any) -> None:
    """What each thread runs: its own share of the tasks, and then what is left of the others'.

    A thread has the same part of a map from one kernel to the next, and so finds that part in its own cache.
    """
    mode = _swap_float_mode(0x9FC0)  # the defaults, with denormals flushed to zero
    thread = _ask(job[_THREAD_NUMBER]) if job[_THREAD_NUMBER] else _take(job, _NEXT_THREAD)
    threads, batch, scratch = job[_THREADS], job[_BATCH], job[_SCRATCH] + thread * job[_SCRATCH_BYTES]
    for other in range(thread, thread + threads):
        owner = other % threads
        start, stop = owner * job[_TASKS] // threads, (owner + 1) * job[_TASKS] // threads
        first = start + _take(job, _TAKEN + owner) * batch
        while first < stop:
            for task in range(first, min(first + batch, stop)):
                _call(job, task, scratch)
            first = start + _take(job, _TAKEN + owner) * batch
    _swap_float_mode(mode)


WORKER = Code(_work, [types.CPointer(types.int64)], from_c=True)
_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _scratch(threads: int, floats: int) -> torch.Tensor:
    """A row of at least `floats` for each thread. The caller's next kernel gets the same rows, still in cache."""
    memory = getattr(_caller, "scratch", None)
    if memory is None or memory.shape[0] < threads or memory.shape[1] < floats:
        rows, columns = (0, 0) if memory is None else memory.shape
        shape = max(rows, threads), max(columns, floats + -floats % LANES)
        memory = _caller.scratch = torch.empty(shape, dtype=torch.float32, device="cpu")
    return memory


class Kernel:
    """Decorates `f(task: Task, ...)`, whose other `parameters` are integers, pointers, scratch memory and records.

    `f(tasks, ...)` then runs that many tasks in parallel. It is compiled, or read from the cache, on the first call.
    Constants are given by name.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function, self.parameters = function, Parameters(function)
        self.compiled: dict[tuple[int, ...], Code] = {}
        assert self.parameters.count <= _MOST_WORDS

    def code(self, *constants: int) -> Code:
        if constants not in self.compiled:
            self.compiled.setdefault(constants, Code(self.function, self.parameters.types(constants)))
        return self.compiled[constants]

    def __call__(self, tasks: int, /, *arguments: Any, **named: Any) -> None:
        constants = tuple([int(named[name]) for name in self.parameters.constants])
        if deferring.skips(code := self.code(*constants), constants):
            return
        words, offsets, floats = self.parameters.words(arguments, named)
        threads = torch.get_num_threads() if tasks > 1 else 1  # all or one: OpenMP ends the threads that a job omits
        memory, job = _scratch(threads, floats), array("q", bytes(8 * (_TAKEN + threads)))
        job[_KERNEL], job[_TASKS], job[_THREADS] = code.address(), tasks, threads
        job[_BATCH] = max(tasks // (threads * _BATCHES_PER_THREAD), 1)
        job[_SCRATCH], job[_SCRATCH_BYTES] = memory.data_ptr(), 4 * memory.shape[1]
        job[_ARGUMENTS : _ARGUMENTS + len(words)] = array("q", words)
        for i in offsets:
            job[_IN_SCRATCH + i] = 1
        _run(job, threads)


def _run(job: array, threads: int) -> None:
    work, pointer = _Work(WORKER.address()), ctypes.c_void_p(job.buffer_info()[0])
    if _openmp and threads > 1:
        job[_THREAD_NUMBER] = _thread_number
        _openmp(work, pointer, threads, 0)
        return
    others = [threading.Thread(target=work, args=(pointer,)) for _ in range(threads - 1)]
    try:
        for thread in others:
            thread.start()
        work(pointer)
    finally:  # even after Ctrl-C, the tensors must outlive the threads that write to them
        for thread in filter(threading.Thread.is_alive, others):
            thread.join()
