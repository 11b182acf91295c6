"""Private: arrays and stored weights in, arrays out. Each kernel runs on the device where its arguments are."""

from . import affine, blocks, k_quants, nf4  # noqa: F401  (each adds its formats to stored.NUMBER_FORMATS)
from . import compiler, packed_attention, products, rowwise, scatter, stored, updates
from .compiler import SIMD, Array, cache_folder
from .devices import (
    chunk_scale,
    as_array,
    to_device_of,
    choose_device,
    device_of,
    dispatched,
    any_without_sync,
    gpu,
    saved_dtype,
    precision,
    to_device,
    to_host,
    token_budget,
)
from .head import frozen_head, has_slabs
from .products import Tuning, automatic_arithmetic, tuning, use_blas
from .scatter import zeros
from .stored import BYTES_PER_VALUE, Stored
from .threads import get_num_threads, set_num_threads
from .updates import add

activate = dispatched(rowwise.activate)
activate_backward = dispatched(rowwise.activate_backward)
adam = dispatched(updates.adam)
add_rows = dispatched(scatter.add_rows)
attention = dispatched(packed_attention.attention)
attention_backward = dispatched(packed_attention.attention_backward)
cross_entropy = dispatched(rowwise.cross_entropy)
dropout = dispatched(rowwise.dropout)
encode = dispatched(stored.encode)
erf = dispatched(rowwise.erf)
matmul = dispatched(products.matmul)
norm = dispatched(rowwise.norm)
norm_backward = dispatched(rowwise.norm_backward)
rmsprop = dispatched(updates.rmsprop)
rotate = dispatched(rowwise.rotate)
rows = dispatched(compiler.rows)
sgd = dispatched(updates.sgd)
shrink = dispatched(updates.shrink)
softmax = dispatched(rowwise.softmax)
sum_of_squares = dispatched(updates.sum_of_squares)
zeros_like = dispatched(scatter.zeros_like)

__all__ = [
    "BYTES_PER_VALUE",
    "SIMD",
    "Array",
    "Stored",
    "Tuning",
    "add",
    "chunk_scale",
    "as_array",
    "automatic_arithmetic",
    "to_device_of",
    "cache_folder",
    "choose_device",
    "device_of",
    "get_num_threads",
    "frozen_head",
    "any_without_sync",
    "gpu",
    "has_slabs",
    "saved_dtype",
    "precision",
    "set_num_threads",
    "to_device",
    "to_host",
    "token_budget",
    "tuning",
    "use_blas",
    "zeros",
]
