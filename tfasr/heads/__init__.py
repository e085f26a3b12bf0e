"""Heads: each turns encoder frames into tokens, and owns its loss."""

from tfasr.heads.base import Head
from tfasr.heads.ctc import CtcHead
from tfasr.heads.transducer import TransducerHead

__all__ = ["CtcHead", "Head", "TransducerHead"]
