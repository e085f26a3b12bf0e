"""Layers that know no model. Each gives the same result whatever a row is padded with."""

from tfasr.layers.attention import RelativeAttention
from tfasr.layers.convolution import ConvolutionModule, Subsampling
from tfasr.layers.front_end import LogMel
from tfasr.layers.masking import frame_mask, zero_padding
from tfasr.layers.normalization import MaskedBatchNorm
from tfasr.layers.randomness import Dropout, SpecAugment, next_seed

__all__ = [
    "ConvolutionModule",
    "Dropout",
    "LogMel",
    "MaskedBatchNorm",
    "RelativeAttention",
    "SpecAugment",
    "Subsampling",
    "frame_mask",
    "next_seed",
    "zero_padding",
]
