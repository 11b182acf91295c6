"""The training loop and its callbacks."""

from ..evaluation.objective import Objective
from .alerts import Alert
from .checkpoints import Checkpoints
from .loop import Callback, Trainer
from .progress import LivePlot, Progress, TensorBoard
from .validation import EarlyStopping, Validation

__all__ = [
    "Alert",
    "Callback",
    "Checkpoints",
    "EarlyStopping",
    "LivePlot",
    "Objective",
    "Progress",
    "TensorBoard",
    "Trainer",
    "Validation",
]
