"""Held-out loss and metrics."""

from .classes import macro_f1, micro_f1
from .held_out import evaluate
from .metrics import accuracy, auc, f1, mae, precision, r2, recall, rmse
from .ranking import spearman

__all__ = ["accuracy", "auc", "evaluate", "f1", "macro_f1", "mae", "micro_f1", "precision", "r2", "recall", "rmse", "spearman"]
