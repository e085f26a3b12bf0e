"""Layers that know no model. Each gives the same result whatever a row is padded with."""

from tfasr.layers.attention import AttentionView, RelativeAttention
from tfasr.layers.convolution import ConvolutionModule, Subsampling
from tfasr.layers.front_end import LogMel
from tfasr.layers.masking import Layout, fold, frame_mask, zero_padding
from tfasr.layers.normalization import LayerNorm, MaskedBatchNorm
from tfasr.layers.randomness import Dropout, SpecAugment, next_seed

__all__ = [
    "AttentionView",
    "ConvolutionModule",
    "Dropout",
    "LayerNorm",
    "Layout",
    "LogMel",
    "MaskedBatchNorm",
    "RelativeAttention",
    "SpecAugment",
    "Subsampling",
    "fold",
    "frame_mask",
    "next_seed",
    "zero_padding",
]
