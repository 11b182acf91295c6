"""CuPy for a machine with no GPU: NumPy behind a wall, and as strict as the real thing or more.

It offers a function, a method or a keyword only if the installed CuPy does. It never turns into a NumPy array by itself,
and never computes with one. New memory holds rubbish. `log` counts launches, and lists each copy to the host.
Kernels run as `executor` says, and cuBLAS is written from its manual: by columns, from addresses, rounding its operands.
"""

import collections
import contextlib
import ctypes
import functools
import inspect
import re
from types import SimpleNamespace

import cupy as real
import numpy as np

from entrenar.kernels import erf

log = SimpleNamespace(launches=collections.Counter(), copies=[], uploads=[])
HOST_ARRAY = "Unsupported type <class 'numpy.ndarray'>"
_recent = collections.deque(maxlen=8)  # arrays whose address was asked for


def _wrap(x):
    if isinstance(x, list | tuple):
        return type(x)(map(_wrap, x))
    return ndarray(np.asarray(x)) if isinstance(x, np.ndarray | np.generic) else x


def _unwrap(x, host_allowed=False):
    if isinstance(x, list | tuple):
        return type(x)(_unwrap(part, host_allowed) for part in x)
    if isinstance(x, np.ndarray) and not host_allowed:
        raise TypeError(HOST_ARRAY)
    return x._values if isinstance(x, ndarray) else x


def _index(index):
    """CuPy sends host indices over, and waits to count a mask."""
    for part in index if isinstance(index, tuple) else (index,):
        if getattr(part, "dtype", None) == np.bool_:
            log.copies.append(8)
    return _unwrap(index, host_allowed=True)


def _check_call(theirs, arguments, options):
    with contextlib.suppress(ValueError):  # not every compiled function tells its signature
        inspect.signature(theirs).bind(*arguments, **options)


def _call(ours, theirs, arguments, options):
    _check_call(theirs, arguments, options)
    with np.errstate(all="ignore"):
        result = _wrap(ours(*_unwrap(arguments), **{name: _unwrap(x) for name, x in options.items()}))
    made = isinstance(result, ndarray) and result._values.flags.owndata
    if isinstance(ours, np.ufunc) or (made and not any(result._values is x for x in _unwrap(arguments))):
        log.launches["CuPy"] += 1
    return result


class ndarray:
    __slots__ = ("__weakref__", "_values")
    __array_priority__, __hash__ = real.ndarray.__array_priority__, None

    def __init__(self, values):
        self._values = values

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if method == "at" and ufunc is np.add:
            return ufunc.at(_unwrap(inputs[0]), _index(inputs[1]), _unwrap(inputs[2]))
        known = all(isinstance(x, ndarray | np.ndarray | np.generic | int | float) for x in inputs)
        if method != "__call__" or not known or not hasattr(real, ufunc.__name__):
            return NotImplemented
        if options.keys() - {"out", "dtype", "casting"}:
            raise TypeError(f"Wrong arguments {options}")
        result = _call(ufunc, lambda *_, **__: None, inputs, options)
        return options["out"][0] if "out" in options else result

    def __array_function__(self, function, types, arguments, options):
        module = functools.reduce(getattr, function.__module__.split(".")[1:], real)
        if not hasattr(module, function.__name__):
            return NotImplemented
        if function is np.split:  # where to cut is read on the host
            arguments = (arguments[0], np.asarray(arguments[1]).tolist(), *arguments[2:])
        if function is np.where and not isinstance(arguments[0], ndarray):
            raise TypeError("The condition must be on the GPU.")
        return _call(function, getattr(module, function.__name__), arguments, options)

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(real.ndarray, name):
            raise AttributeError(f"CuPy's arrays have no {name}")
        if not callable(found := getattr(self._values, name)):
            return _wrap(found)
        return lambda *arguments, **options: _call(
            getattr(np.ndarray, name), getattr(real.ndarray, name), (self, *arguments), options
        )

    @property
    def flags(self):
        names = "c_contiguous", "f_contiguous", "owndata"
        return SimpleNamespace(**{name: getattr(self._values.flags, name) for name in names})

    @property
    def data(self):
        _recent.append(self._values)
        return SimpleNamespace(ptr=self._values.ctypes.data, values=self._values)

    def get(self):
        log.copies.append(self._values.nbytes)
        return self._values.copy()

    def __getitem__(self, index):
        found = self._values[_index(index)]
        return (
            _call(lambda: found, lambda: None, (), {})
            if np.ndim(found) and found.flags.owndata
            else _wrap(found)
        )

    def __setitem__(self, index, value):
        log.launches["CuPy"] += 1
        self._values[_index(index)] = _unwrap(value)

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __deepcopy__(self, _):
        return self.copy()

    def __repr__(self):
        return repr(self.get())


def _add_operators():
    for name in "item", "tolist", "__bool__", "__float__", "__int__":
        setattr(ndarray, name, lambda self, name=name: getattr(self.get(), name)())
    mixin = np.lib.mixins.NDArrayOperatorsMixin
    for name, method in vars(mixin).items():
        if inspect.isfunction(method) and hasattr(real.ndarray, name):
            setattr(ndarray, name, functools.partialmethod(_operate, method))


def _operate(self, method, *other):
    if re.fullmatch("__i(add|sub|mul|truediv|pow)__", method.__name__):  # these never defer
        return method(self, getattr(other[0], "__cupy_get_ndarray__", lambda: other[0])())
    defers = other and getattr(other[0], "__array_priority__", 0) > self.__array_priority__
    return NotImplemented if defers else method(self, *other)


_add_operators()


def asarray(x, dtype=None):
    if isinstance(x, ndarray):
        return x if dtype in (None, x.dtype) else x.astype(dtype)
    log.uploads.append((values := np.array(x, dtype)).nbytes)
    return ndarray(values)


def empty(shape, dtype):
    return ndarray(np.full(shape, np.nan if np.dtype(dtype).kind == "f" else 0x7FFF, dtype))


def zeros(shape, dtype):
    return _call(np.zeros, real.zeros, (shape, dtype), {})


# Kernels


class Module:
    def load(self, binary):
        assert isinstance(binary, bytes)

    def get_function(self, name):
        return functools.partial(_launch, name)


executor = None  # a function of a kernel's name, blocks, threads and arguments


def _launch(name, grid, block, arguments):
    (blocks,), (threads,) = grid, block
    assert 0 < blocks < 2**31 and 32 <= threads <= 1024 and threads & (threads - 1) == 0
    assert all(x is None or type(x) in (int, np.float32, SimpleNamespace) for x in arguments)
    log.launches[name] += 1
    executor(name, blocks, threads, [x.values.reshape(-1) if hasattr(x, "ptr") else x for x in arguments])


# cuBLAS. The numbers are those of cublas_api.h and library_types.h.

R_32F, R_16F, R_16BF, COMPUTE_32F, COMPUTE_TF32 = 0, 2, 14, 68, 77


def _matrices(address, kind, lead, stride, count, height, width):
    """`count` column-major matrices, which must lie within one array."""
    owner = next(x for x in reversed(_recent) if x.ctypes.data == address)
    assert owner.dtype == (np.float32 if kind == R_32F else np.uint16) and owner.flags.c_contiguous
    assert lead >= max(1, height) and (count - 1) * stride + (width - 1) * lead + height <= owner.size
    strides = [owner.itemsize * step for step in (stride, 1, lead)]
    return np.lib.stride_tricks.as_strided(owner, (count, height, width), strides)


def _operand(bits, kind, compute):
    if kind != R_32F:
        wide = bits.view(np.float16) if kind == R_16F else (bits.astype(np.uint32) << 16).view(np.float32)
        return wide.astype(np.float32)
    return (bits.view(np.uint32) + 0x1000 & 0xFFFFE000).view(np.float32) if compute == COMPUTE_TF32 else bits


def _result(x, kind):
    if kind != R_16BF:
        return x if kind == R_32F else x.astype(np.float16).view(np.uint16)
    bits = x.view(np.uint32)
    return np.where(np.isnan(x), 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16)


def gemmStridedBatchedEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB,
    beta, C, Ctype, ldc, strideC, batchCount, computeType, algo,
):  # fmt: skip
    assert all(type(x) is int for x in locals().values()) and (handle, algo) == (1, -1)
    assert Atype == Btype and Ctype in (R_32F, Atype) and min(m, n, k, batchCount) > 0
    assert computeType == COMPUTE_32F or (computeType, Atype) == (COMPUTE_TF32, R_32F)
    a = _matrices(A, Atype, lda, strideA, batchCount, *((k, m) if transa else (m, k)))
    b = _matrices(B, Btype, ldb, strideB, batchCount, *((n, k) if transb else (k, n)))
    c = _matrices(C, Ctype, ldc, strideC, batchCount, m, n)
    a, b = (_operand(x.mT if turn else x, Atype, computeType) for x, turn in ((a, transa), (b, transb)))
    alpha, beta = (ctypes.c_float.from_address(address).value for address in (alpha, beta))
    with np.errstate(all="ignore"):
        c[...] = _result(alpha * (a @ b) + (beta * _operand(c, Ctype, COMPUTE_32F) if beta else 0), Ctype)
    log.launches[f"cuBLAS {Atype} {computeType}"] += 1


def gemmEx(
    handle,
    transa,
    transb,
    m,
    n,
    k,
    alpha,
    A,
    Atype,
    lda,
    B,
    Btype,
    ldb,
    beta,
    C,
    Ctype,
    ldc,
    computeType,
    algo,
):
    gemmStridedBatchedEx(
        handle, transa, transb, m, n, k, alpha, A, Atype, lda, 0, B, Btype, ldb, 0, beta, C, Ctype, ldc, 0, 1, computeType, algo
    )  # fmt: skip


cuda = SimpleNamespace(
    Module=Module,
    Device=lambda index=None: SimpleNamespace(use=lambda: None, compute_capability="90"),
    get_cublas_handle=lambda: 1,
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 2, memGetInfo=lambda: (80 << 30, 80 << 30),
        CUDA_R_32F=R_32F, CUDA_R_16F=R_16F, CUDA_R_16BF=R_16BF,
    ),
    cublas=SimpleNamespace(
        gemmEx=gemmEx, gemmStridedBatchedEx=gemmStridedBatchedEx, CUBLAS_OP_N=0, CUBLAS_OP_T=1, CUBLAS_GEMM_DEFAULT=-1,
        CUBLAS_COMPUTE_32F=COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_TF32=COMPUTE_TF32,
    ),
)  # fmt: skip
special = SimpleNamespace(erf=lambda x: ndarray(erf(_unwrap(x))))
