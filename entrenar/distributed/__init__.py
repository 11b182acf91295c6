"""Training across processes and machines, on MPI. A manifest's `training.distributed` section puts it to work."""

from .world import rank

__all__ = ["rank"]
