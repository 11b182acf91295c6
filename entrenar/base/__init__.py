"""Errors and files."""

from .errors import InputError, RunError

__all__ = ["InputError", "RunError"]
