"""A GPU for the tests: the real one under `pytest --gpu`, and otherwise the stand-in, with two ways to run its kernels.

numba's simulator runs threads, barriers and shared memory, and is slow. For whole runs, the same source is compiled
for the CPU as a single thread, which also gives it numba's integer and float types, as on a GPU.
"""

import contextlib
import functools
import itertools
import sys
import types

import numba
import numpy as np
import pytest

from entrenar.kernels import devices, opening


class Pointer:
    """A flat array that refuses any place outside it."""

    def __init__(self, values):
        self.values = values

    def __getitem__(self, at):
        assert at >= 0
        return self.values[at]

    def __setitem__(self, at, value):
        assert at >= 0
        self.values[at] = value


def grouped(kernel, flat):
    """A launch's arguments, with each named tuple put together again."""
    flat = iter(flat)
    return [
        hint(*itertools.islice(flat, len(hint._fields))) if hasattr(hint, "_fields") else next(flat)
        for hint in kernel.hints
    ]


def in_simulator(kernel, blocks, threads, arguments, most=(2, 4)):
    given = grouped(kernel, [Pointer(x) if isinstance(x, np.ndarray) else x for x in arguments])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(2e-5)  # the simulator polls its threads at each barrier
    try:
        kernel.simulate(*given, blocks=min(blocks, most[0]), threads=min(threads, most[1]))
    finally:
        sys.setswitchinterval(interval)


@numba.extending.intrinsic
def _as_pointer(_, address):
    kind = numba.types.voidptr
    return kind(address), lambda context, builder, _, given: builder.inttoptr(
        given[0], context.get_value_type(kind)
    )


ALONE = {
    "my_turns": lambda count: range(count),
    "leads_warp": lambda: True,
    "barrier": lambda: None,
    "tile_memory": lambda: (np.full(12288, 0x7FFF, np.uint16), np.full(6144, np.nan, np.float32)),
    "floats_at": lambda address, count: numba.carray(_as_pointer(address), count, np.float32),
    "shorts_at": lambda address, count: numba.carray(_as_pointer(address), count, np.uint16),
    "my_rows": lambda height: range(height),
    "my_items": lambda count: range(count),
    "my_columns": lambda start, stop: range(start, stop),
    "leads": lambda: True,
    "shared": lambda: None,
    "_combine": lambda cells, x, by_maximum: x,
}


@functools.cache
def for_the_cpu(function, helper=False):
    """A kernel or a helper, compiled with all that it calls."""
    njit = functools.partial(numba.njit, no_cpython_wrapper=helper, no_cfunc_wrapper=True)

    def swapped(value):
        return for_the_cpu(value, True) if isinstance(value, types.FunctionType) else value

    if function.__name__ in ALONE:
        return njit(ALONE[function.__name__])
    names = {
        name: swapped(x) for name, x in function.__globals__.items() if name in function.__code__.co_names
    }
    cells = tuple(types.CellType(swapped(cell.cell_contents)) for cell in function.__closure__ or ())
    clone = types.FunctionType(function.__code__, names | {"__name__": __name__}, closure=cells)
    return njit(clone, boundscheck=True, error_model="numpy")


def as_one_thread(kernel, blocks, threads, arguments):
    given = [
        np.empty(0, hint.__metadata__[0]) if x is None else x for hint, x in zip(kernel.fields, arguments)
    ]
    for_the_cpu(kernel.function)(*grouped(kernel, given))


@contextlib.contextmanager
def offered(real, execute=as_one_thread):
    """In this block there is a GPU, which has not been opened."""
    from entrenar.kernels.cuda import arrays, compiler, flash, packed_attention, products

    with pytest.MonkeyPatch.context() as patch:
        for name, value in vars(devices._Gpu()).items():
            patch.setattr(devices.gpu, name, value)
        if not real:
            import stand_in

            patch.setattr(opening, "has_driver", lambda: True)
            patch.setattr(arrays, "cupy", stand_in)
            patch.setattr(arrays, "special", stand_in.special)
            patch.setattr(compiler.Kernel, "binary", lambda kernel, _: (b"", kernel.name))
            patch.setattr(stand_in, "executor", lambda name, *rest: execute(compiler.KERNELS[name], *rest))
        try:
            yield patch
        finally:
            for cached in opening._automatic, flash.table_of, packed_attention.plan, products.tables:
                cached.cache_clear()
            for kernel in compiler.KERNELS.values():
                vars(kernel).pop("_launch", None)


@contextlib.contextmanager
def opened(real, execute=as_one_thread):
    """In this block `auto` is a GPU. The self-check has tests of its own, and float32 products are exact."""
    from entrenar.kernels.cuda import arrays, checking

    with offered(real, execute) as patch:
        patch.setattr(checking, "self_check", lambda backend: None)
        patch.setattr(arrays, "use_tf32", False)
        opening.choose_device("cuda")
        yield patch
