"""Starting one model from another's weights."""

import logging

import numpy as np

from tfasr.errors import ModelError
from tfasr.models import BaseModel
from tfasr.models.saving import merged_copy
from tfasr.models.weights import WeightReport, weights_by_name

logger = logging.getLogger(__name__)


def copy_weights(source: BaseModel, target: BaseModel, *, encoder_only: bool = False) -> WeightReport:
    """Copies the weights whose name and shape match, and logs what is copied and what is new.

    With another vocabulary, even one of the same size, weights outside the encoder that are indexed by token stay new.
    With an extended one they are copied, and listed as missing too, since their added tokens have yet to be learned.
    """
    theirs, report = weights_by_name(merged_copy(source) if source._adapters else source), WeightReport()
    old_size, new_size = source.tokenizer.vocab_size, target.tokenizer.vocab_size
    same_tokens = source.tokenizer.piece_bytes == target.tokenizer.piece_bytes[:old_size]
    for name, weight in weights_by_name(target).items():
        other = theirs.pop(name, None)
        by_token = not same_tokens and new_size in weight.shape
        if other is not None and other.shape != weight.shape:
            if same_tokens and not encoder_only and _grows_by_token(other.shape, weight.shape, old_size, new_size):
                # An added token starts as the mean of the old ones, so its logit never beats their best.
                added = [(0, new - old) for old, new in zip(other.shape, weight.shape, strict=True)]
                weight.assign(np.pad(other.numpy(), added, "mean"))
                report.copied.append(name)
                report.missing.append(name)
                continue
            report.misshapen.append(f"{name} is {list(weight.shape)} here but {list(other.shape)} there")
        elif other is None or ((by_token or encoder_only) and not name.startswith("encoder/")):
            report.missing.append(name)
        else:
            weight.assign(other.numpy())
            report.copied.append(name)
    report.unused.extend(theirs)
    if not report.copied:
        raise ModelError(f"No weight of the model to start from fits this one. {report.problems()}")
    parts = dict.fromkeys("/".join(name.split("/")[:2]) for name in report.copied)
    logger.info("Copied %d weights, of %s.", len(report.copied), ", ".join(parts))
    logger.debug("Copied: %s", ", ".join(report.copied))
    logger.info("New weights: %s.", "; ".join(report.missing + report.misshapen) or "none")
    if report.unused:
        logger.info("Not used: %s.", ", ".join(report.unused))
    return report


def _grows_by_token(old: tuple[int, ...], new: tuple[int, ...], old_size: int, new_size: int) -> bool:
    changes = {(before, after) for before, after in zip(old, new, strict=False) if before != after}
    return len(old) == len(new) and changes == {(old_size, new_size)}
