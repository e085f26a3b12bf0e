"""Text normalization: NFC and single spaces always, anything else only by name."""

from tfasr.text.normalization import check_normalization, normalize

__all__ = ["check_normalization", "normalize"]
