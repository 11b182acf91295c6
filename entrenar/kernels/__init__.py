"""Private: arrays and stored weights in, arrays out."""

from . import affine, blocks, k_quants, nf4  # noqa: F401  (each adds its formats to stored.PACKINGS)
from .compiler import SIMD, Array, cache_folder, rows
from .packed_attention import attention, attention_backward
from .products import Tuning, matmul, tuning, use_blas
from .rowwise import cross_entropy, dropout, erf, rms_norm, rms_norm_backward, rotate, swiglu, swiglu_backward
from .stored import BYTES_PER_VALUE, Stored, encode
from .threads import get_num_threads, set_num_threads
from .updates import adam, rmsprop, sgd, sum_of_squares

__all__ = [
    "BYTES_PER_VALUE",
    "SIMD",
    "Array",
    "Stored",
    "Tuning",
    "adam",
    "attention",
    "attention_backward",
    "cache_folder",
    "cross_entropy",
    "dropout",
    "encode",
    "erf",
    "get_num_threads",
    "matmul",
    "rms_norm",
    "rms_norm_backward",
    "rmsprop",
    "rotate",
    "rows",
    "set_num_threads",
    "sgd",
    "sum_of_squares",
    "swiglu",
    "swiglu_backward",
    "tuning",
    "use_blas",
]
