"""Writing a model for other tools, and checking what was written."""

from .exporting import export_adapter, export_model
from .folder import save_model
from .report import Report

__all__ = ["Report", "export_adapter", "export_model", "save_model"]
