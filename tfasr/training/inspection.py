"""What a stored model or run holds."""

import math
from collections import Counter
from typing import Any

from tfasr import storage
from tfasr.config.yaml_files import read_yaml
from tfasr.loading import load
from tfasr.models import SpeechModel
from tfasr.models.weights import weights_by_name
from tfasr.training import checkpoint_files


def describe(path: storage.PathLike, *, weights: bool = False) -> dict[str, Any]:
    model = load(path)
    named = weights_by_name(model)
    counts: Counter[str] = Counter()
    for name, weight in named.items():
        counts["/".join(name.split("/")[:-1][:2]) or name] += math.prod(weight.shape)
    tokenizer = model.tokenizer
    found: dict[str, Any] = {
        "class": type(model).__name__,
        "model": model.settings.to_dict() if isinstance(model, SpeechModel) else {"sample_rate": model.sample_rate},
        "tokenizer": {
            "class": type(tokenizer).__name__,
            "vocab_size": tokenizer.vocab_size,
            "normalization": list(tokenizer.normalization),
        },
        "decoding": model.decoding.to_dict(),
        "parameters": {
            "total": counts.total(),
            "trainable": sum(math.prod(weight.shape) for weight in model.trainable_weights),
            "parts": dict(counts),
        },
    }
    if model.compiled:
        found["step"] = model.step
    if storage.is_dir(path) and storage.exists(config := storage.join(path, "config.yaml")):
        steps = list(checkpoint_files.by_step(storage.join(path, "checkpoints")))
        found["run"] = {"checkpoint_steps": steps, **{k: v for k, v in read_yaml(config).items() if k not in found}}
    if weights:
        found["weights"] = {
            name: {
                "shape": list(each.shape),
                "mean": _rounded(each.numpy().mean()),
                "deviation": _rounded(each.numpy().std()),
            }
            for name, each in named.items()
        }
    return found


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
