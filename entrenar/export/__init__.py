"""Writing models for other programs."""

from .folder import save_model

__all__ = ["save_model"]
