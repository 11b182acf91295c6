"""Reading runs."""

from .run import Run
from .snapshot import EpochSummary, TrainingSnapshot, compute_epoch_summaries

__all__ = ["EpochSummary", "Run", "TrainingSnapshot", "compute_epoch_summaries"]
