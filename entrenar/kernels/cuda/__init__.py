"""Private: the CUDA back end. It needs the extra `cuda`, and is imported when a GPU is opened."""

from .checking import start

__all__ = ["start"]
