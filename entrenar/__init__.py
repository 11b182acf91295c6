"""Train and fine-tune real models on an ordinary CPU, without PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Each name is imported on first use, so that `import entrenar` and the quick commands stay quick.
_HOMES = {
    "autograd": [
        "Tensor", "arange", "cat", "cumsum", "gradcheck", "logsumexp", "manual_seed", "mixed_precision", "no_grad",
        "ones", "randn", "record", "stack", "where", "zeros",
    ],
    "base": ["InputError", "RunError"],
    "kernels": ["get_num_threads", "set_num_threads", "use_blas"],
    "run.running": ["train"],
    "models": ["load_model"],
    "monitor": ["Run"],
}
_PACKAGES = (
    "data distill distributed efficiency evaluation export formats lora manifest merge models monitor nn optim "
    "quant training"
)
__all__ = sorted([*_PACKAGES.split(), *(name for names in _HOMES.values() for name in names)])

if TYPE_CHECKING:
    from .autograd import (  # noqa: F401
        Tensor,
        arange,
        cat,
        cumsum,
        gradcheck,
        logsumexp,
        manual_seed,
        mixed_precision,
        no_grad,
        ones,
        randn,
        record,
        stack,
        where,
        zeros,
    )
    from .base import InputError, RunError  # noqa: F401
    from .kernels import get_num_threads, set_num_threads, use_blas  # noqa: F401
    from .run.running import train  # noqa: F401
    from .models import load_model  # noqa: F401
    from .monitor import Run  # noqa: F401


def __getattr__(name: str) -> Any:
    if name in _PACKAGES.split():
        return importlib.import_module(f".{name}", __name__)
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f".{home}", __name__), name)
    raise AttributeError(f"module 'entrenar' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
