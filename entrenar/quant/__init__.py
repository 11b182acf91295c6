"""Fewer bits for each weight."""

from .arrays import Quantized, quantize
from .layers import fake_quantize, quantize_model

__all__ = ["Quantized", "fake_quantize", "quantize", "quantize_model"]
