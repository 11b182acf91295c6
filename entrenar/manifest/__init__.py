"""The YAML description of a job."""

from .reading import load_manifest
from .reference import json_schema
from .schema import Manifest

__all__ = ["Manifest", "json_schema", "load_manifest"]
