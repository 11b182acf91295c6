"""Private: arrays and stored weights in, arrays out. Each kernel runs on the device where its arguments are."""

from . import affine, blocks, k_quants, low_bits, nf4  # noqa: F401  (each adds its formats to stored.NUMBER_FORMATS)
from . import backends, compiler, low_rank, packed_attention, products, rowwise, scatter, stored, updates
from .compiler import SIMD, Array, cache_folder
from .devices import (
    any_without_sync,
    as_array,
    chunk_scale,
    device_of,
    dispatched,
    gpu,
    to_device_of,
    to_host,
)
from .head import frozen_head, has_slabs
from .low_rank import factor_gradients, matmul_through
from .opening import choose_device, to_device, token_budget
from .precisions import PRECISIONS, Arithmetic, arithmetic_for, precision, products_in_words
from .products import Tuning, has_apples_blas, tuning, use_blas
from .rowwise import probabilities
from .scatter import zeros
from .stored import BYTES_PER_VALUE, Stored, decoded
from .threads import get_num_threads, set_num_threads
from .updates import add_bias

activate = dispatched(rowwise.activate)
activate_backward = dispatched(rowwise.activate_backward)
adam = dispatched(updates.adam)
add = dispatched(updates.add)
add_rows = dispatched(scatter.add_rows)
all_halved = dispatched(backends.all_halved)
attention = dispatched(packed_attention.attention)
attention_backward = dispatched(packed_attention.attention_backward)
cross_entropy = dispatched(rowwise.cross_entropy)
dropout = dispatched(rowwise.dropout)
encode = dispatched(stored.encode)
erf = dispatched(rowwise.erf)
halved = dispatched(backends.halved)
matmul = dispatched(products.matmul)
norm = dispatched(rowwise.norm)
norm_backward = dispatched(rowwise.norm_backward)
outer = dispatched(low_rank.outer)
rmsprop = dispatched(updates.rmsprop)
rotate = dispatched(rowwise.rotate)
rows = dispatched(compiler.rows)
sgd = dispatched(updates.sgd)
shrink = dispatched(updates.shrink)
softmax = dispatched(rowwise.softmax)
sum_of_squares = dispatched(updates.sum_of_squares)
together = dispatched(backends.together)
zeros_like = dispatched(scatter.zeros_like)

__all__ = [
    "BYTES_PER_VALUE", "PRECISIONS", "SIMD", "Arithmetic", "Array", "Stored", "Tuning", "add_bias", "any_without_sync",
    "arithmetic_for", "as_array", "cache_folder", "choose_device", "chunk_scale", "decoded", "device_of", "factor_gradients",
    "frozen_head", "get_num_threads", "gpu", "has_apples_blas", "has_slabs", "matmul_through", "precision",
    "probabilities", "products_in_words", "set_num_threads", "to_device", "to_device_of", "to_host", "token_budget",
    "tuning", "use_blas", "zeros",
]  # fmt: skip
