"""The training loop and its callbacks."""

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
    "Progress",
    "TensorBoard",
    "Trainer",
    "Validation",
]
