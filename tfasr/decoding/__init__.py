"""Searches that turn a head's outputs into tokens."""

from tfasr.decoding.ctc_greedy import ctc_greedy as ctc_greedy
from tfasr.decoding.result import Decoded as Decoded
from tfasr.decoding.result import Emissions as Emissions
from tfasr.decoding.result import Hypothesis as Hypothesis
from tfasr.decoding.scorer import Scorer as Scorer
from tfasr.decoding.transducer_steps import TransducerSteps as TransducerSteps
