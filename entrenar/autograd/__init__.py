"""Tensors and their gradients. Users reach these as `entrenar.Tensor` and so on."""

from .check import gradcheck
from .creating import arange, ones, randn, zeros
from .functions import cumsum, logsumexp
from .parameter import Parameter
from .random import manual_seed
from .tape import is_grad_enabled, mixed_precision, no_grad
from .tensor import Tensor, cat, record, stack, where

__all__ = [
    "Parameter",
    "Tensor",
    "arange",
    "cat",
    "cumsum",
    "gradcheck",
    "is_grad_enabled",
    "logsumexp",
    "manual_seed",
    "mixed_precision",
    "no_grad",
    "ones",
    "randn",
    "record",
    "stack",
    "where",
    "zeros",
]
