"""The command line."""

from . import merging  # noqa: F401  (it adds its command)
from .commands import main

__all__ = ["main"]
