"""Tensors and their gradients. Users reach these as `entrenar.Tensor` and so on."""

from .check import gradcheck
from .parameter import Parameter
from .random import manual_seed
from .tape import is_grad_enabled, mixed_precision, no_grad
from .tensor import Tensor, cat, record, stack, where

__all__ = [
    "Parameter",
    "Tensor",
    "cat",
    "gradcheck",
    "is_grad_enabled",
    "manual_seed",
    "mixed_precision",
    "no_grad",
    "record",
    "stack",
    "where",
]
