"""From files to batches."""

from .batches import ArrayDataset
from .loader import DataLoader, Loader
from .tokenizer import Tokenizer, load_tokenizer
from .tokens import TokenDataset

__all__ = ["ArrayDataset", "DataLoader", "Loader", "TokenDataset", "Tokenizer", "load_tokenizer"]
