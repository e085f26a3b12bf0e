"""Names on the Hugging Face Hub, and their files."""

import os
import re

from tfasr import storage
from tfasr.errors import ModelError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".keras", ".h5", ".tflite", ".onnx", ".safetensors", ".json", ".jsonl", ".yaml", ".wav", ".mp3")
_ENOUGH = ["model.safetensors", "config.json", "preprocessor_config.json", "tokenizer_config.json", "vocab.json"]


def is_hub_name(name: storage.PathLike) -> bool:
    # `runs/typo` beside a real `runs` is a mistyped path, and is not sent to the Hub.
    shaped = isinstance(name, str) and _HUB_NAME.fullmatch(name) and not name.lower().endswith(_FILE_SUFFIXES)
    return bool(shaped) and not os.path.exists(os.path.dirname(name))


def fetch(name: storage.PathLike, patterns: list[str]) -> str:
    """A folder, local or not, that holds those of the model's files that match."""
    if not is_hub_name(name):
        return os.fspath(name)
    import huggingface_hub
    from huggingface_hub import errors

    missing = f"There is no file or folder '{name}', and"
    try:
        cached = [huggingface_hub.try_to_load_from_cache(str(name), file) for file in _ENOUGH]
        if all(isinstance(path, str) for path in cached):  # then the model neither waits for the Hub nor changes
            return os.path.dirname(str(cached[0]))
        return str(huggingface_hub.snapshot_download(str(name), allow_patterns=patterns))
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"{missing} the Hugging Face Hub has no open model of that name. Check the spelling; a private or gated "
            "model needs HF_TOKEN."
        ) from error
    except Exception as error:  # the Hub's client lets through those of whichever HTTP library it uses
        raise ModelError(
            f"{missing} no model of that name could be fetched from the Hugging Face Hub ({type(error).__name__}). "
            "Check the spelling and the network, or download the model elsewhere and name its folder."
        ) from error
