"""The YAML description of a job."""

from .reading import load_manifest
from .schema import Manifest

__all__ = ["Manifest", "load_manifest"]
