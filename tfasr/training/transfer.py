"""Starting one model from another's weights."""

import logging

from tfasr.errors import ModelError
from tfasr.models import BaseModel
from tfasr.models.weights import WeightReport, weights_by_name

logger = logging.getLogger(__name__)


def copy_weights(source: BaseModel, target: BaseModel, *, encoder_only: bool = False) -> WeightReport:
    """Copies the weights whose name and shape match, and logs what is copied and what is new.

    With another vocabulary, even one of the same size, weights outside the encoder that are indexed by token stay new.
    """
    theirs, report = weights_by_name(source), WeightReport()
    same_tokens = source.tokenizer.piece_bytes == target.tokenizer.piece_bytes
    for name, weight in weights_by_name(target).items():
        other = theirs.pop(name, None)
        by_token = not same_tokens and target.tokenizer.vocab_size in weight.shape
        if other is not None and other.shape != weight.shape:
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
