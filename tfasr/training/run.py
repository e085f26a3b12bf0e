"""One training run, from a recipe to a run folder."""

import atexit
import contextlib
import gc
import hashlib
import logging
import math
import os
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfasr import metrics, storage
from tfasr.config.recipe import Recipe, read_recipe
from tfasr.corpora import Manifest
from tfasr.corpora.mixing import read_corpora
from tfasr.data import Batches
from tfasr.errors import ConfigError, TfasrError, without_secrets
from tfasr.models import BaseModel, workers
from tfasr.models.callbacks import Health, Validation, check_callbacks, check_schedules
from tfasr.optimization.update import strategy_scope
from tfasr.training import assembly, checkpoint_files, resuming
from tfasr.training.averaging import MovingAverage
from tfasr.training.baseline import Baseline
from tfasr.training.checkpoints import Checkpoints, Interrupted
from tfasr.training.devices import describe_devices, make_strategy, warn_of_unusable_gpu
from tfasr.training.reporting import History, Progress, TensorBoard
from tfasr.training.run_folder import RunFolder, open_run
from tfasr.training.stopping import EarlyStopping, Limits
from tfasr.training.trial import try_costliest

logger = logging.getLogger(__name__)


class StoredRecipe:
    """Puts the recipe into each checkpoint, so that a resumed run can tell what has changed."""

    def __init__(self, written_out: dict[str, Any]) -> None:
        self.written_out = written_out

    def get_state(self) -> dict[str, Any]:
        return self.written_out

    def set_state(self, state: dict[str, Any]) -> None:
        """Nothing to restore: it was compared before the model was built."""


def train(
    recipe: Recipe | storage.PathLike,
    overrides: Sequence[str] = (),
    *,
    dry_run: bool = False,
    resume_from: storage.PathLike | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
) -> BaseModel:
    """Trains a recipe, resuming from the newest checkpoint in its `run_dir`.

    Args:
        recipe: A YAML file, a URL or the name of a shipped recipe.
        overrides: Settings of the form "KEY=VALUE".
        dry_run: Checks the settings, devices and data, runs the costliest batches, and writes nothing.
        resume_from: Another checkpoint to resume from.
        callbacks: Further Keras callbacks. Those with `get_state` and `set_state` are checkpointed and restored.

    Returns:
        The model as the run left it.
    """
    recipe = recipe if isinstance(recipe, Recipe) else read_recipe(recipe, overrides)
    strategy = make_strategy(recipe.training)
    manifest = read_corpora(recipe.data.train)
    chief = workers.is_chief(strategy)
    with (
        _quiet_unless(chief),
        open_run(recipe.run_dir, writes=chief and not dry_run) as folder,
        _explaining_lost_workers(strategy),
    ):
        logger.info("Training on %s, in %s.", describe_devices(strategy), recipe.training.precision)
        warn_of_unusable_gpu(recipe.training)
        validation = _validation_corpora(recipe)  # before the model, which may have to be downloaded
        checkpoint = resume_from or checkpoint_files.newest_whole(storage.join(recipe.run_dir, "checkpoints"))
        if len(set(workers.gather(strategy, checkpoint and storage.name(checkpoint)))) > 1:
            raise ConfigError(f"The workers see different checkpoints in {recipe.run_dir}. Put it on shared storage.")
        with strategy_scope(strategy):
            model = assembly.resumed_model(recipe, checkpoint) if checkpoint else assembly.build_model(recipe, manifest)
        assembly.set_decoding(model, recipe, manifest)
        batches = _batches(manifest, model, recipe, training=True)
        last_step = _last_step(recipe, batches)
        with strategy_scope(strategy):
            _compile(model, recipe, last_step)
        held_out = {name: _batches(rows, model, recipe, training=False) for name, rows in validation.items()}
        callbacks, saver, board = _callbacks(model, recipe, held_out, folder, last_step, callbacks)
        check_callbacks(model, callbacks, validates=False)
        logger.info(
            "%s parameters, %d tokens, %d replica(s). %d clips, %.2f hours, %d batches an epoch.",
            f"{model.count_params():,}",
            model.tokenizer.vocab_size,
            strategy.num_replicas_in_sync,
            len(batches.utterances),
            batches.seconds[: len(batches.utterances)].sum() / 3600,
            len(batches),
        )
        if model._adapters:
            trained = sum(math.prod(weight.shape) for weight in model.trainable_weights)
            logger.info("With LoRA, %s of them train.", f"{trained:,}")
        if checkpoint:
            saver.restore(model, checkpoint)
        first_step = model.step
        try_costliest(model, batches)
        for validation_set in held_out.values():
            try_costliest(model, validation_set, training=False, first=recipe.training.validation.max_batches)
        if dry_run:
            check_schedules(model, last_step)
            logger.info("The dry run passed. Nothing was written.")
            return model
        if chief:
            folder.write_config(assembly.written_out(recipe, model))
        with _recording_errors(board):
            resuming.fit(
                model,
                batches,
                callbacks=callbacks,
                epochs=recipe.training.epochs,
                steps_per_epoch=recipe.training.steps_per_epoch,
            )
        if batches.dropped.reasons:
            logger.warning("Clips left out of training: %s. train.log names them.", batches.dropped.summary())
        best = "" if saver.best_score is None else f" The best {saver.monitor} was {saver.best_score:.4g}."
        if checkpoint and model.step == first_step and (limits := _limits_met(recipe, model.step, saver)):
            logger.info(
                "This run is already finished, at step %d.%s To train on, raise %s. To start anew, change run_dir.",
                model.step,
                best,
                " and ".join(limits),
            )
        else:
            logger.info("Finished at step %d.%s", model.step, best)
    return model


def _limits_met(recipe: Recipe, step: int, saver: Checkpoints) -> list[str]:
    """The keys that keep a run from going on."""
    training, parts = recipe.training, saver.state.parts
    stopping = parts.get("EarlyStopping")
    met = {
        "epochs": training.epochs and saver.position.epoch >= training.epochs,
        "steps": training.steps and step >= training.steps,
        "minutes": training.minutes and parts["Limits"].seconds >= 60 * training.minutes,
        "early_stopping.patience": stopping and stopping.waited >= stopping.patience,
    }
    return [f"training.{key}" for key, is_met in met.items() if is_met]


def _batches(manifest: Manifest, model: BaseModel, recipe: Recipe, *, training: bool) -> Batches:
    options = recipe.data.model_dump(exclude={"train", "validation"})
    options["replicas"] = model.distribute_strategy.num_replicas_in_sync
    return Batches(
        manifest,
        model.tokenizer,
        sample_rate=model.sample_rate,
        training=training,
        seed=recipe.seed,
        model=model,
        **options,
    )


def _last_step(recipe: Recipe, batches: Batches) -> int | None:
    training = recipe.training
    per_epoch = training.steps_per_epoch or resuming.steps_in_epoch(batches, training.accumulate_steps)
    return min(filter(None, [training.steps, (training.epochs or 0) * per_epoch]), default=None)


def _compile(model: BaseModel, recipe: Recipe, last_step: int | None) -> None:
    training = recipe.training
    width: Any = getattr(getattr(model, "encoder", None), "width", None)
    optimizer = assembly.build_optimizer(training, width=width, last_step=last_step)
    options: dict[str, Any] = {"jit_compile": training.jit_compile, "accumulate_steps": training.accumulate_steps}
    if training.recompute_activations:  # a subclass's own `compile` need not know this keyword
        options["recompute_activations"] = True
    model.compile(optimizer, **options)
    model.add_metric(metrics.StepLoss())
    model.add_metric(metrics.WER(), training=training.training_wer)
    model.add_metric(metrics.CER(), training=False)


def _validation_corpora(recipe: Recipe) -> dict[str, Manifest]:
    sets = {}
    for name, path in recipe.data.validation.items():
        is_file = os.path.isfile(storage.absolute(path))  # and not a pipe, which can be read only once
        is_file = is_file or (storage.is_remote(path) and storage.exists(path) and not storage.is_dir(path))
        if is_file and not any(map(str.strip, storage.read_lines(path))):
            logger.warning("The validation set %s is empty, and is skipped.", path)
            continue
        sets[name] = Manifest.read(path)
    return sets


def _scored_on(monitor: str, held_out: dict[str, Batches], max_batches: int | None) -> str:
    """A digest of the clips behind the monitored score, by which a resumed run tells whether old scores compare."""
    owners = [name for name in held_out if monitor.startswith(f"val_{name}_" if name else "val_")]
    if not owners:
        return ""
    rows = held_out[max(owners, key=len)].utterances
    clips = [(without_secrets(row.audio_filepath), row.offset, row.text) for row in rows]  # signatures get renewed
    return hashlib.sha256(repr((clips, max_batches)).encode()).hexdigest()


def _callbacks(
    model: BaseModel,
    recipe: Recipe,
    held_out: dict[str, Batches],
    folder: RunFolder,
    last_step: int | None,
    of_user: Sequence[keras.callbacks.Callback],
) -> tuple[list[keras.callbacks.Callback], Checkpoints, TensorBoard]:
    """All callbacks in their order, and the two that the run itself speaks to."""
    training, max_batches = recipe.training, recipe.training.validation.max_batches
    sets = {
        name: data.spread(tf.data.Dataset.range(min(len(data), max_batches or len(data))), model.distribute_strategy)
        for name, data in held_out.items()
    }
    ema = MovingAverage(decay=training.ema_decay) if training.ema_decay else None
    using = ema.swapped_in if ema else contextlib.nullcontext
    validation = Validation(sets, using=using, **training.validation.model_dump(exclude={"max_batches"}))
    monitor = training.monitor or [*validation.log_names(["wer"]), "loss"][0]
    watched: dict[str, Any] = {
        "monitor": monitor,
        "direction": training.direction,
        "scored_on": _scored_on(monitor, held_out, max_batches),
        "using": using,
    }
    stopping, history = training.early_stopping, History(storage.join(recipe.run_dir, "history.jsonl"))
    candidates = [
        Limits(steps=training.steps, minutes=training.minutes),
        ema,
        validation if sets else None,
        Progress(every_steps=training.log.every_steps, smoothing=training.log.smoothing),
        Health(last_step),
        history,
        EarlyStopping(**watched, **stopping.model_dump()) if stopping else None,
    ]
    callbacks = [callback for callback in candidates if callback is not None]
    parts = [
        StoredRecipe(assembly.written_out(recipe, model)),
        *(callback for callback in callbacks if hasattr(callback, "get_state")),
    ]
    saver = Checkpoints(recipe.run_dir, parts=parts, **watched, **training.checkpoints.model_dump())
    board = TensorBoard(
        os.path.join(folder.local, "tensorboard"),
        every_steps=training.log.every_steps,
        profile_steps=training.log.profile_steps,
        best_score=lambda: saver.best_score,
    )
    baseline = [Baseline(validation, saver, history, board)] if recipe.model.init_from and sets else []
    return [*callbacks, *of_user, saver, board, *baseline, folder], saver, board


@contextlib.contextmanager
def _recording_errors(board: TensorBoard) -> Iterator[None]:
    """Puts the exception that ends a run into its log and TensorBoard."""
    try:
        yield
    except BaseException as error:
        text = str(error) if isinstance(error, TfasrError) else without_secrets(traceback.format_exc())
        logger.debug("The run ended: %s", text)
        with contextlib.suppress(Exception):  # the same error, such as a full disk, may stop this write
            board.write_text("interrupted" if isinstance(error, Interrupted) else "exception", text)
            board.on_train_end()
        raise


@contextlib.contextmanager
def _explaining_lost_workers(strategy: tf.distribute.Strategy) -> Iterator[None]:
    lost = (
        tf.errors.UnavailableError,
        tf.errors.DeadlineExceededError,
        tf.errors.AbortedError,
        tf.errors.CancelledError,
    )
    try:
        yield
    except (*lost, tf.errors.FailedPreconditionError, tf.errors.UnknownError, tf.errors.InternalError) as error:
        if workers.worker_count(strategy) == 1 or not (isinstance(error, lost) or "ollective" in error.message):
            raise
        # A failed all-reduce leaves its thread pool open, which would print a traceback when it is collected at exit.
        atexit.register(gc.freeze)
        raise TfasrError(
            f"Another worker has died or stopped answering ({type(error).__name__}). Restart all of them to resume."
        ) from error


@contextlib.contextmanager
def _quiet_unless(chief: bool) -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(before if chief else logging.INFO)
    try:
        yield
    finally:
        logging.disable(before)
