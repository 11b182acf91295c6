"""Training a student on its teachers' predictions."""

from .caching import cached
from .layers import LayerMatch
from .student import Distiller
from .teachers import Teacher

__all__ = ["Distiller", "LayerMatch", "Teacher", "cached"]
