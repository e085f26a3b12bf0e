"""Layers that know no model. Each gives the same result whatever a row is padded with."""

from tfasr.layers.attention import AttentionView, RelativeAttention  # noqa: F401
from tfasr.layers.convolution import ConvolutionModule, Subsampling  # noqa: F401
from tfasr.layers.front_end import LogMel
from tfasr.layers.masking import Layout, fold, frame_mask, zero_padding  # noqa: F401
from tfasr.layers.normalization import LayerNorm, MaskedBatchNorm  # noqa: F401
from tfasr.layers.randomness import Dropout, SpecAugment, next_seed  # noqa: F401

__all__ = ["Dropout", "LogMel", "MaskedBatchNorm", "SpecAugment", "frame_mask", "zero_padding"]
