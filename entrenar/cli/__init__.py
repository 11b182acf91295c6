"""The command line."""

from . import measuring, merging, using  # noqa: F401  (they add their commands)
from .commands import main

__all__ = ["main"]
