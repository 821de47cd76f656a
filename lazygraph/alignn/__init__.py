"""ALIGNN's data pipeline without its cache: the same batches, built when they are needed.

It may import every part but `benchmark` and `cli`.
"""

from lazygraph.alignn.collate import Collate
from lazygraph.alignn.conv.fuse import fuse
from lazygraph.alignn.loaders import get_train_val_loaders
from lazygraph.alignn.predict import Predictor

__all__ = ["Collate", "Predictor", "fuse", "get_train_val_loaders"]
