"""Private: arrays and stored weights in, arrays out."""

from . import affine, blocks, k_quants, nf4  # noqa: F401  (each adds its formats to stored.PACKINGS)
from .compiler import SIMD, Array, cache_folder, rows
from .packed_attention import attention, attention_backward
from .products import Tuning, matmul, tuning, use_blas
from .rowwise import activate, activate_backward, cross_entropy, dropout, erf, norm, norm_backward, rotate, softmax
from .scatter import add_rows, zeros
from .stored import BYTES_PER_VALUE, Stored, encode
from .threads import get_num_threads, set_num_threads
from .updates import adam, rmsprop, sgd, shrink, sum_of_squares

__all__ = [
    "BYTES_PER_VALUE",
    "SIMD",
    "Array",
    "Stored",
    "Tuning",
    "activate",
    "activate_backward",
    "adam",
    "add_rows",
    "attention",
    "attention_backward",
    "cache_folder",
    "cross_entropy",
    "dropout",
    "encode",
    "erf",
    "get_num_threads",
    "matmul",
    "norm",
    "norm_backward",
    "rmsprop",
    "rotate",
    "rows",
    "set_num_threads",
    "sgd",
    "shrink",
    "softmax",
    "sum_of_squares",
    "tuning",
    "use_blas",
    "zeros",
]
