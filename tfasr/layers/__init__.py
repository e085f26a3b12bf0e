"""Layers that know no model. Each gives the same result whatever finite values a row is padded with."""

from tfasr.layers.front_end import LogMel
from tfasr.layers.masking import frame_mask, zero_padding
from tfasr.layers.normalization import MaskedBatchNorm
from tfasr.layers.randomness import Dropout, SpecAugment
from tfasr.layers.recomputing import call_block

__all__ = ["Dropout", "LogMel", "MaskedBatchNorm", "SpecAugment", "call_block", "frame_mask", "zero_padding"]
