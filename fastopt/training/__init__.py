"""The training loop `fit`, its `History`, and the data set splitter `split`."""

from fastopt.training.history import History
from fastopt.training.loop import fit
from fastopt.training.splitting import Split, split

__all__ = ["History", "Split", "fit", "split"]
