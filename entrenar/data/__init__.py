"""From files to batches."""

from .batches import ArrayDataset
from .loader import DataLoader, Loader
from .sequences import SequenceBatch
from .tokenizer import Tokenizer, load_tokenizer
from .tokens import TokenDataset

__all__ = [
    "ArrayDataset",
    "DataLoader",
    "Loader",
    "SequenceBatch",
    "TokenDataset",
    "Tokenizer",
    "load_tokenizer",
]
