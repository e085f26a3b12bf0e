"""Models that run without tfasr: writing them, checking them against the live model, and running them."""

from tfasr.exporting.publishing import export
from tfasr.exporting.running import ExportedModel, is_export, load_export
from tfasr.exporting.servable import Servable

__all__ = ["ExportedModel", "Servable", "export", "is_export", "load_export"]
