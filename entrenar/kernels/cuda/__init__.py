"""Private: the CUDA namesake of each kernel. It needs the extra `cuda`, and is imported when a GPU is opened."""

from .arrays import erf, rows, tokens_that_fit, zeros_like
from .checking import start
from .packed_attention import attention, attention_backward
from .products import encode, matmul, upload
from .rowwise import activate, activate_backward, cross_entropy, dropout, norm, norm_backward, rotate, softmax
from .updates import adam, add_rows, rmsprop, sgd, shrink, sum_of_squares

__all__ = [
    "activate",
    "activate_backward",
    "adam",
    "add_rows",
    "attention",
    "attention_backward",
    "cross_entropy",
    "dropout",
    "encode",
    "erf",
    "matmul",
    "norm",
    "norm_backward",
    "rmsprop",
    "rotate",
    "rows",
    "sgd",
    "shrink",
    "softmax",
    "start",
    "sum_of_squares",
    "tokens_that_fit",
    "upload",
    "zeros_like",
]
