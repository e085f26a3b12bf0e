"""From a manifest to batches."""

from tfasr.data.dataset import Batches, make_dataset

__all__ = ["Batches", "make_dataset"]
