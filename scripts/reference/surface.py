"""What tfasr promises to keep: its names, commands and config keys, read from the code.

The reference pages and the test that pins the surface both come from here. Nothing that it gives depends on the
version of Python or of a library.
"""

import inspect
import json
import types
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

import typer

import tfasr
from tfasr import registry
from tfasr.cli import app
from tfasr.config.model import model_settings
from tfasr.config.recipe import ModelSection, Recipe
from tfasr.config.settings import Settings

# The promised members of each public class, beside those that it inherits. `__init__` means that users may construct
# it. Any other member is there for tfasr's own packages, and may change.
MEMBERS = {
    "Augmentation": "__init__",
    "BaseModel": "__init__ make make_loss compile add_metric fit evaluate predict train_on_batch test_on_batch"
    " predict_on_batch gradient_step compute_loss train_step test_step predict_step recognize recognize_beam"
    " save save_weights load_weights export tokenizer sample_rate frame_seconds decoding beam_size named_metrics"
    " enable_lora merge_lora use_loss_scale step skipped_steps unalignable_clips updater.gradients",
    "CharacterTokenizer": "train",
    "Decoded": "text tokens times end_times scores score n_best language",
    "DecodingSettings": "__init__ replace",
    "Evaluation": "summary write_hypotheses write_report utterances hypotheses score unreadable loss",
    "ExportReport": "size decodes_as_stored comparison.live_wer comparison.exported_wer comparison.utterances"
    " comparison.changed comparison.stored_wer",
    "ExportedModel": "format sample_rate frame_seconds",
    "Emissions": "tokens frames end_frames scores",
    "Encoder": "call output_length start_stream stream width frame_seconds max_seconds chunk_samples",
    "Head": "call make_loss min_frames greedy search align log_probs frame_logits start_stream stream"
    " graph_search has_times decoding_priority",
    "Hypothesis": "__init__ tokens frames end_frames scores score",
    "Manifest": "__init__ read write texts",
    "Recognizer": "__init__ transcribe transcribe_each stream align log_probs model settings has_word_times",
    "Scorer": "start step finish",
    "SentencePieceTokenizer": "train",
    "SpeechModel": "from_preset call compile encode decode head encoder encoder.extractor frame_seconds",
    "Stream": "feed finish events utterances partial draft buffers",
    "StreamEvent": "as_dict type transcript audio_seconds",
    "Tokenizer": "__init__ normalize encode decode detokenize vocab_size unknown_id normalization",
    "Transcript": "text words duration score n_best language confidence",
    "Utterance": "load id audio_filepath text duration offset speaker channel extra",
    "WeightReport": "copied missing misshapen unused",
    "Word": "text start end confidence attached channel",
    "data.Batches": "__init__ __len__ batch",
    "layers.Dropout": "__init__ call",
    "layers.LogMel": "__init__ call",
    "layers.MaskedBatchNorm": "__init__ call",
    "layers.SpecAugment": "__init__ call",
    "losses.CTC": "__init__",
    "losses.FromOutput": "__init__",
    "losses.Loss": "__init__ __call__",
    "metrics.CER": "__init__",
    "metrics.Labels": "__init__",
    "metrics.Logits": "__init__",
    "metrics.LogitsLength": "__init__",
    "metrics.StepLoss": "__init__",
    "metrics.WER": "__init__",
    "optimization.Adam": "__init__",
    "optimization.AdamW": "__init__",
    "optimization.Cosine": "__init__",
    "optimization.Exponential": "__init__",
    "optimization.FrozenAtFirst": "__init__",
    "optimization.Muon": "__init__",
    "optimization.Transformer": "__init__",
    "scoring.ErrorCounts": "substitutions deletions insertions length errors rate",
    "scoring.Pair": "__init__ id reference hypothesis fields",
    "scoring.Score": "__init__ summary compare words characters",
    "training.Checkpoints": "__init__ restore save best_score",
    "training.EarlyStopping": "__init__",
    "training.History": "__init__",
    "training.Limits": "__init__",
    "training.MovingAverage": "__init__ swapped_in",
    "training.Position": "epoch",
    "training.Progress": "__init__",
    "training.TensorBoard": "__init__",
    "training.Validation": "__init__",
}
# The same object under a second name, which the reference describes once.
ALIASES = {"data.make_dataset": "make_dataset", "TfasrError": "errors.TfasrError"}


def public_names() -> Iterator[tuple[str, Any]]:
    """Each name below `tfasr.` with its object, the top level first."""
    top = {name: getattr(tfasr, name) for name in tfasr.__all__}
    yield from ((name, value) for name, value in top.items() if not inspect.ismodule(value))
    for package, module in top.items():
        if inspect.ismodule(module):
            yield from ((f"{package}.{name}", getattr(module, name)) for name in module.__all__)


def bases(cls: type) -> list[str]:
    """The nearest public classes that `cls` derives from: tfasr's, Keras' or Python's."""
    import keras

    known = {value: f"tfasr.{name}" for name, value in public_names() if isinstance(value, type)}
    known |= {each: each.__name__ for each in (Exception, OSError, ValueError, typing.get_origin(typing.Sequence))}
    known |= {
        keras.Model: "keras.Model",
        keras.layers.Layer: "keras.layers.Layer",
        keras.losses.Loss: "keras.losses.Loss",
        keras.metrics.Metric: "keras.metrics.Metric",
        keras.callbacks.Callback: "keras.callbacks.Callback",
        keras.optimizers.Optimizer: "keras.optimizers.Optimizer",
        keras.optimizers.schedules.LearningRateSchedule: "keras.optimizers.schedules.LearningRateSchedule",
    }
    found = [each for each in cls.__mro__[1:] if each in known]
    return [known[each] for each in found if not any(each in other.__mro__[1:] for other in found)]


def members(name: str, cls: type) -> dict[str, Any]:
    """The promised members: a function for each method, and None for each attribute."""
    from tfasr.encoders.wav2vec2 import Wav2Vec2Encoder
    from tfasr.exporting.checking import Comparison
    from tfasr.optimization.update import Updater

    # Internal types, reached only through an attribute.
    inner = {"updater": Updater, "comparison": Comparison, "encoder": Wav2Vec2Encoder}
    found = {}
    for member in ("" if issubclass(cls, Exception) else MEMBERS[name]).split():
        holder, _, last = member.rpartition(".")
        if holder:
            _member(cls, holder)
        found[member] = _member(inner[holder] if holder else cls, last)
    return found


def _member(cls: type, name: str) -> Any:
    value = getattr(cls, name, None)
    if inspect.isroutine(value) and callable(value):
        return getattr(value, "__func__", value)
    ours = [each for each in cls.__mro__ if each.__module__.startswith("tfasr.")]
    if hasattr(cls, name) or any(name in inspect.get_annotations(each) for each in ours):
        return None
    constructors = [vars(each)["__init__"] for each in ours if "__init__" in vars(each)]
    if any(name in inspect.unwrap(each).__code__.co_names for each in constructors):
        return None
    raise AttributeError(f"{cls.__name__}.{name} is promised, but is not there.")


def signature(function: Any, cls: type | None = None) -> str:
    """The parameters and their defaults, without annotations, whose text differs between versions."""
    if cls and issubclass(cls, Settings) and function.__name__ == "__init__":
        return f"(*, {', '.join(f'{name}={_python(field.default)}' for name, field in cls.model_fields.items())})"
    parts, starred = [], False
    for each in list(inspect.signature(function).parameters.values())[bool(cls) :]:
        if each.kind is each.KEYWORD_ONLY and not starred:
            parts.append("*")
        starred |= each.kind in (each.VAR_POSITIONAL, each.KEYWORD_ONLY)
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        parts.append(stars + each.name + ("" if each.default is each.empty else f"={_python(each.default)}"))
    return f"({', '.join(parts)})"


def _python(value: Any) -> str:
    plain = value is None or isinstance(value, str | int | float | tuple)
    return repr(value).replace("'", '"') if plain else "..."


class Parameter(NamedTuple):
    spelling: str  # `--flag`, `-f` and `--no-flag`, or an argument's name in capitals
    is_argument: bool
    takes: str  # its choices, a kind of value, or "" for a switch
    default: str
    required: bool
    repeats: bool
    help: str
    placeholder: str  # what `--help` shows for its value, if the command says


def commands(group: Any = None, prefix: str = "tfasr") -> Iterator[tuple[str, str, list[Parameter]]]:
    """Each command's words, help and parameters."""
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix} {name}")
        else:
            hints = typing.get_type_hints(command.callback)
            yield f"{prefix} {name}", command.help, [_parameter(each, hints[each.name]) for each in command.params]


def _parameter(each: Any, annotation: Any) -> Parameter:
    is_argument = each.param_type_name == "argument"
    spellings = sorted(each.opts, key=len, reverse=True) + each.secondary_opts
    kind = _options(annotation)[0]
    kind = typing.get_args(kind)[0] if typing.get_origin(kind) is list else kind
    takes = "|".join(typing.get_args(kind)) or {bool: "", int: "N", float: "X"}.get(kind, "TEXT")
    return Parameter(
        each.name.upper() if is_argument else ", ".join(spellings),
        is_argument,
        takes,
        "" if each.default is None or each.default is False else _yaml(each.default),
        each.required,
        each.multiple or each.nargs == -1,
        each.help or "",
        each.metavar or "",
    )


class Key(NamedTuple):
    table: str  # a section's dotted name, and in brackets its `type` if it has several
    name: str  # dotted, below the table's
    type: str
    default: str


_TABLES = (
    "model",
    "model.lora",
    "model.heads",
    "tokenizer",
    "data",
    "data.augmentation",
    "training",
    "training.optimizer",
    "decoding",
)


def config_keys(cls: type[Settings] = Recipe, table: str = "", prefix: str = "") -> Iterator[Key]:
    for name, field in cls.model_fields.items():
        if table == "model.heads" and not prefix and name not in _built_in("head"):
            continue
        if cls is ModelSection and name in ("encoder", "heads"):  # a recipe holds these unparsed, to merge them
            field = model_settings().model_fields[name]
        path, options = f"{table}.{prefix}{name}".lstrip("."), _options(field.annotation)
        sections = [each for each in options if inspect.isclass(each) and issubclass(each, Settings)]
        if len(sections) > 1:
            for each in sections:
                kind = each.model_fields["type"].default
                if path != "model.encoder" or kind in _built_in("encoder"):
                    yield from config_keys(each, f"{path} ({kind})")
        elif sections and path in _TABLES:
            yield from config_keys(sections[0], path)
        elif sections:
            if types.NoneType in options:
                yield Key(table, prefix + name, "section", "null" if field.default is None else "{}")
            if path != "training.encoder_optimizer":  # the keys of `optimizer` again
                yield from config_keys(sections[0], table, f"{prefix}{name}.")
        elif not (name == "type" and table.endswith(")")):
            default = "required" if field.is_required() else _yaml(field.get_default(call_default_factory=True))
            nullable = types.NoneType in options and default != "null"
            names = ", ".join(f"`{name}`" for name in _built_in(_NAMES_OF.get(path)))
            yield Key(table, prefix + name, (names or _type(field.annotation)) + ", `null`" * nullable, default)


_NAMES_OF = {"model.type": "model", "tokenizer.type": "tokenizer", "decoding.head": "head"}


def _built_in(kind: Any) -> list[str]:
    return [name for name, cls in registry.registered(kind).items() if registry.is_built_in(cls)] if kind else []


def _options(annotation: Any) -> list[Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _options(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [found for each in arguments for found in _options(each)]
    return [annotation]


def _type(annotation: Any) -> str:
    words = []
    for each in _options(annotation):
        origin, arguments = typing.get_origin(each), typing.get_args(each)
        if origin is typing.Literal:
            words += [f"`{value}`" for value in arguments]
        elif origin is tuple:
            words.append(f"{'list' if arguments[-1] is ... else 'pair'} of {_type(arguments[0])}")
        elif origin is dict:
            words.append(f"map of {_type(arguments[1])}")
        elif each is not types.NoneType:
            words.append(each.__name__)
    return ", ".join(words)


def _yaml(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
