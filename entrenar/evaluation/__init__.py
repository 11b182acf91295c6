"""Held-out loss and metrics."""

from .held_out import evaluate
from .metrics import accuracy, auc, f1, mae, precision, r2, recall, rmse

__all__ = ["accuracy", "auc", "evaluate", "f1", "mae", "precision", "r2", "recall", "rmse"]
