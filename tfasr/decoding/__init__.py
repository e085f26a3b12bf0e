"""Searches that turn a head's outputs into tokens."""

from tfasr.decoding.alignment import ctc_align, transducer_align
from tfasr.decoding.ctc_beam import ctc_beam_search
from tfasr.decoding.ctc_greedy import ctc_greedy
from tfasr.decoding.result import Decoded, Emissions, Hypothesis, describe, unbatch
from tfasr.decoding.scorer import Scorer
from tfasr.decoding.transducer_beam import transducer_beam_search
from tfasr.decoding.transducer_greedy import transducer_greedy
from tfasr.decoding.transducer_steps import TransducerSteps

__all__ = [
    "Decoded",
    "Emissions",
    "Hypothesis",
    "Scorer",
    "TransducerSteps",
    "ctc_align",
    "ctc_beam_search",
    "ctc_greedy",
    "describe",
    "transducer_align",
    "transducer_beam_search",
    "transducer_greedy",
    "unbatch",
]
