"""Searches that turn a head's outputs into tokens."""

from tfasr.decoding.alignment import ctc_align as ctc_align
from tfasr.decoding.alignment import transducer_align as transducer_align
from tfasr.decoding.ctc_beam import ctc_beam_search as ctc_beam_search
from tfasr.decoding.ctc_greedy import ctc_greedy as ctc_greedy
from tfasr.decoding.result import Decoded as Decoded
from tfasr.decoding.result import Emissions as Emissions
from tfasr.decoding.result import Hypothesis as Hypothesis
from tfasr.decoding.result import describe as describe
from tfasr.decoding.result import unbatch as unbatch
from tfasr.decoding.scorer import Scorer as Scorer
from tfasr.decoding.transducer_beam import transducer_beam_search as transducer_beam_search
from tfasr.decoding.transducer_greedy import transducer_greedy as transducer_greedy
from tfasr.decoding.transducer_steps import TransducerSteps as TransducerSteps
