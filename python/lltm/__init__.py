"""The LLTM recurrent cell on fused CPU and CUDA kernels, with the interfaces of `torch.nn.LSTM` and `LSTMCell`."""

from ._layer import LLTM
from ._op import cell
from ._step import LLTMCell

__all__ = ["LLTM", "LLTMCell", "cell"]

# Pickles then name the public module.
LLTM.__module__ = LLTMCell.__module__ = __name__
