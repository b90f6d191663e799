"""The CheckpointManager: when to save, and what to resume from."""

import contextlib
import functools
import json
import math
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Self

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._base import direction, files
from orbitlite._base.checks import require
from orbitlite._base.host_state import Stateful
from orbitlite._base.redaction import redact_config
from orbitlite._base.trigger import Trigger
from orbitlite._base.types import Json, Nest, Strategy, Variable
from orbitlite._compat.variables import backing_variable, is_variable
from orbitlite._input.resuming import Replay, ResumableInput
from orbitlite.checkpoint import _format, _hyperparameters, _loading, _migrate
from orbitlite.checkpoint._contents import Contents, strategy_of
from orbitlite.checkpoint._errors import Damaged, Gone, Mismatch, reading_from, together
from orbitlite.checkpoint._folder import Retention, RunFolder
from orbitlite.checkpoint._frozen import ProgramWeights
from orbitlite.checkpoint._reading import CheckpointReader
from orbitlite.checkpoint._saving import Saver
from orbitlite.checkpoint._signals import Preempted, Signals

_DEFAULT_SECS = 60.0
# By model, folder and key, since a script may make a manager for each dataset that it trains on.
_REPLAYS: weakref.WeakKeyDictionary[object, dict[object, Replay]] = weakref.WeakKeyDictionary()


class CheckpointManager:
    """Saves and restores a run, so that one killed at any moment resumes with identical results.

    With several workers, each creates the manager and makes the same calls in the same order.

    Args:
        directory: The run's folder, on any file system that `tf.io.gfile` knows.
        state: A Trainer. Or a dict of models, optimizers, metrics, variables, random generators,
            `tf.data` iterators, and objects with `get_state` and `set_state`. `get_state` returns
            numbers, strings, None, arrays, and lists and dicts of them; tuples come back as lists.
            An iterator cannot be distributed. If its pipeline is unseeded or calls Python, make the
            manager before you read from it.
        step_counter: The variable that numbers the checkpoints; by default a Trainer's step.
            Without one, they count up from 1.
        every_steps: A save is due when the step reaches or passes a multiple of this.
        every_secs: A save is due this long after the last, by the chief's clock. With neither
            interval, a minute.
        max_to_keep: How many of the newest checkpoints to keep; None keeps all.
        keep_best: How many more to keep, the best by `best_metric`. Scores are stored in the
            checkpoints, so the ranking survives restarts. NaN and infinities are never best, and
            only the evaluations of the job that trains count.
        best_metric: A key of the values that `record_metrics` gets.
        higher_is_better: By default inferred from the kind of metric, or else from its name. It is
            an error if neither tells.
        read_only: For a job that evaluates. It takes no lock, writes nothing, and ignores saved
            entries that are not in `state`. In a folder of `fit`, it reads the last stage.
        restart_input: Whether training data that cannot continue from its saved position starts at
            its beginning. By default that is an error, unless it is new data after a finished run.
        background: Whether `save` returns as soon as it has a snapshot, which is one more copy in
            host memory of what this worker writes. The next save waits for it. A failure is raised
            on every worker at the next `is_due`, `save` or `sync`.
        config: Settings as JSON values. A restore lists those that differ from the checkpoint's.
            Credentials in URLs and trackers' arguments are never stored or shown.
        init_fn: What `restore_or_initialize` calls if there is no checkpoint. A restore also calls
            it if saved frozen weights are damaged, since it may load the same ones.
        strategy: By default the Trainer's, or that of the variables.
        clock: Returns the time in seconds, for `every_secs`.

    Attributes:
        final: The `final` mark of the checkpoint that was last saved or restored; see `save`.

    Examples:
        >>> step = tf.Variable(7)
        >>> with orbitlite.CheckpointManager("run", {"step": step}, step_counter=step) as manager:
        ...     path = manager.save()
        ...     _ = step.assign(0)
        ...     manager.restore_or_initialize(), int(step)
        ('run/ckpt-7', 7)
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: object,
        *,
        step_counter: tf.Variable | None = None,
        every_steps: int | None = None,
        every_secs: float | None = None,
        max_to_keep: int | None = 3,
        keep_best: int = 0,
        best_metric: str | None = None,
        higher_is_better: bool | None = None,
        read_only: bool = False,
        restart_input: bool = False,
        background: bool = True,
        config: Mapping[str, Json] | None = None,
        init_fn: Callable[[], object] | None = None,
        strategy: Strategy | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.directory = files.checked("directory", directory)
        self.read_only = read_only
        self._folder = RunFolder(self.directory.rstrip("/") or self.directory)
        self._contents = contents = Contents(state, strategy)
        if step_counter is None and contents.trainer is not None:
            step_counter = contents.trainer.global_step
        is_sound = is_variable(step_counter) or (step_counter is None and every_steps is None)
        require("step_counter", step_counter, is_sound, "Pass the variable that counts the steps")
        self._counter = None if step_counter is None else backing_variable(step_counter)
        self._has_interval = every_steps is not None or every_secs is not None
        every_secs = every_secs if self._has_interval else _DEFAULT_SECS
        self._trigger = Trigger(every_steps, every_secs, clock, self._count() or 0)
        self._retention = Retention(max_to_keep, keep_best, best_metric, higher_is_better)
        self._background, self._strategy = background, strategy
        self._config = config and redact_config(json.loads(json.dumps(config, default=str)))
        self._init_fn = init_fn
        self._workers = contents.workers
        needs = functools.partial(_loading.needs_of, contents)
        own = ProgramWeights(contents, init_fn)
        self._finder = _loading.CheckpointFinder(self._workers, needs, own)
        self._signals = Signals()
        self._saved_step: int | None = None  # Of the last save or restore.
        self._metrics: tuple[int | None, dict[str, float]] = None, {}
        self.final: str | None = None
        self._saver = None
        if not read_only:
            self._saver = Saver(self._folder, self._retention, self._workers)
            contents.prepare_to_save()
        self._replay = _hyperparameters.HyperparameterReplay(
            contents.settings, contents.trained_model, os.path.normpath(self.directory)
        )
        self._restart_input = restart_input
        for key, value in contents.inputs().items():
            self._apply_policy(key, value)
        self._untrained_at: object = self._count()  # The count, until the next step or save.
        self._restored: object = None  # The step and the count of the latest restore.

    @property
    def checkpoints(self) -> list[str]:
        """The checkpoints' paths, oldest first. Waits for this worker's background save."""
        folder = self._settled()
        return [folder.path(step) for step in folder.steps()]

    @property
    def latest_checkpoint(self) -> str | None:
        """The path of the newest checkpoint, if there is one."""
        step = (folder := self._settled()).newest()
        return None if step is None else folder.path(step)

    @property
    def best_checkpoint(self) -> str | None:
        """With `keep_best`, the path of the best checkpoint, if one has been evaluated."""
        self.settle_direction()
        best = self._retention.best((folder := self._settled()).metrics())
        return folder.path(best[0]) if best else None

    @property
    def is_saving(self) -> bool:
        """Whether this worker is still writing a checkpoint in the background."""
        return self._saver is not None and self._saver.is_busy

    @property
    def strategy(self) -> Strategy:
        """The strategy that was given, or else that of the variables in `state`."""
        return self._strategy or strategy_of(self.saved_variables())

    @property
    def saves_trainer(self) -> bool:
        """Whether `state` has an `orbitlite.Trainer`, which finds all state of its step itself."""
        return bool(self._contents.trainers)

    def saved_variables(self) -> list[Variable]:
        """Returns the variables that a checkpoint would hold now."""
        return [*self._contents.table().values()]

    def track(self, name: str, value: Stateful) -> None:
        """Also saves `value`, an object with `get_state` and `set_state`, under `name`.

        Unlike the objects in the constructor's `state`, it is optional: a restore succeeds even if
        the checkpoint lacks `name`, or has it though the program does not track it.
        """
        self._contents.tracked[name] = value
        if isinstance(value, ResumableInput):
            self._apply_policy(name, value)

    def settle_direction(self, evaluator: object = None) -> None:
        """Infers `higher_is_better` if it is None, from the metrics of the `evaluator`.

        Raises:
            ValueError: If neither the evaluator's metric nor the name `best_metric` tells.
        """
        retention, name = self._retention, self._retention.best_metric
        if name is not None and retention.higher_is_better is None:
            retention.higher_is_better = direction.higher_is_better(name, evaluator)

    # Saving.

    def is_due(self) -> bool:
        """Whether `every_steps` or `every_secs` calls for a save. Raises a failed save's error."""
        saver = self._require_saver()
        if not self._has_interval and saver.is_busy:  # A slow disk must not hold up training.
            self._trigger.restart(self._count() or 0)
        own = [self._trigger.has_passed(self._count() or 0), saver.has_failed]
        reports = self._workers.exchange(own)
        if any(failed for _, failed in reports):
            saver.sync()
        return reports[0][0]  # The chief's clock decides.

    def save(
        self,
        checkpoint_number: int | tf.Variable | None = None,
        check_interval: bool = True,
        *,
        final: str | None = None,
    ) -> str | None:
        """Saves a checkpoint and returns its path. Saving a step again replaces it atomically.

        Args:
            checkpoint_number: By default, the step.
            check_interval: Whether a manager with `every_steps` or `every_secs` returns None,
                unless a save is due or is the run's first.
            final: `"finished"` or `"stopped"` tells the jobs that `follow` the run that it is over,
                and lets a resumed run go on with new data.
        """
        saver = self._require_saver()
        may_wait = check_interval and self._has_interval and self._saved_step is not None
        if may_wait and not self.is_due():
            return None
        step = self._count() if checkpoint_number is None else int(np.asarray(checkpoint_number))
        if step is None:
            saver.sync()
            step = max(self._workers.exchange(self._folder.newest() or 0)) + 1
        if step < 0:
            raise ValueError(f"The checkpoint's number is {step}. Use 0 or more.")
        metrics = self._metrics[1] if self._metrics[0] == step else {}
        fields = {"counter": self._count(), "config": self._config, "metrics": metrics}
        self._contents.variable_index()  # It builds a Trainer, which may bring up further settings.
        fields["settings"] = self._replay.to_json()
        for data in self._contents.inputs().values() if final else ():
            data.finish()
        saver.save(self._contents, step=step, final=final, **fields)
        self._untrained_at = math.nan
        self._saved_step, self.final = step, final
        self._trigger.restart(self._count() or 0)
        if not self._background:
            saver.sync()
        return self._folder.path(step)

    def record_metrics(self, step: int, values: Mapping[str, Nest]) -> bool:
        """Records the `values` of an evaluation for `keep_best`, before or after `step` is saved.

        Returns:
            Whether the step is among the best but has no checkpoint, and so is worth a `save`.
        """
        if (name := self._retention.best_metric) is None:
            return False
        saver, step = self._require_saver(), int(step)
        if name not in values:
            raise Mismatch(f"`best_metric` is {name!r}. Use one of {', '.join(values)}.")
        self.settle_direction()
        score = float(np.asarray(values[name]))
        self._metrics = step, ({name: score} if math.isfinite(score) else {})
        saver.sync()
        saved = self._folder.metrics() if self._workers.index == 0 else {}  # The chief decides.
        is_wanted = step in self._retention.best({**saved, step: self._metrics[1]})
        is_wanted = self._workers.exchange(is_wanted and step not in saved)[0]
        saver.set_metrics(*self._metrics)
        return is_wanted

    def sync(self) -> None:
        """Waits until all background saves are on disk, and raises the error of any that failed."""
        if self._saver is not None:
            self._saver.sync()

    def close(self) -> None:
        """Waits for any background save, and unlocks the run's folder for another job."""
        saver, self._saver = self._saver, None
        if saver is not None:
            with contextlib.closing(saver):
                saver.sync()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or not issubclass(kind, tf.errors.OpError):  # The devices still answer.
            if self._restored == (self._saved_step, self._count()):  # The run was further on.
                self._replay.rewind_hyperparameters()
            self._replay.note_run_values()
        if kind is not None and self._saver is not None:  # The other workers may be gone.
            saver, self._saver = self._saver, None
            saver.close()
        self.close()

    # Preemption.

    @contextlib.contextmanager
    def handling_signals(self) -> Iterator[None]:
        """A context in which SIGTERM, SIGHUP and Ctrl-C only set a flag for `save_if_preempted`."""
        with self._signals.handling() as is_outermost:
            yield
        if is_outermost and self._signals.received:  # It came too late to be answered.
            self._signals.received = False
            raise Preempted(self.latest_checkpoint)

    def is_preempted(self) -> bool:
        """Whether any worker has received SIGTERM, SIGHUP or Ctrl-C since the last call."""
        if has_signal := any(self._workers.exchange(self._signals.received)):
            self._signals.received = False
        return has_signal

    def save_if_preempted(
        self, checkpoint_number: int | tf.Variable | None = None, *, exits: bool = True
    ) -> None:
        """Saves if any worker got a termination signal, and then raises `Preempted` if `exits`."""
        if self.is_preempted():
            path = self.save(checkpoint_number, check_interval=False)
            self.sync()
            if exits:
                raise Preempted(path)

    # Restoring.

    def restore_or_initialize(self) -> str | None:
        """Loads the newest intact checkpoint and returns its path. With none, calls `init_fn`.

        Raises:
            CheckpointError: If all checkpoints are damaged, if the newest intact one does not fit
                `state`, or if another job prunes the newest ten times in a row as it is read.
        """
        self._prepare_to_restore()
        for _ in range(_loading.ATTEMPTS):
            if (found := self._newest()) is None:
                break
            with contextlib.suppress(Gone):  # There is a newer one then.
                return self._load(found)
        else:
            raise _loading.overtaken_error(self._folder)
        if self._init_fn is not None:
            self._init_fn()
            self._trigger.restart(self._count() or 0)
            return None
        with together(self._workers), reading_from(self.directory):
            names = files.names_in(self.directory)
            if any(name.endswith(".index") for name in names):  # As an Orbit program writes.
                raise Mismatch(
                    f"{self.directory} holds checkpoints of `tf.train.Checkpoint`. Use "
                    "`tf.train.CheckpointManager` for them, restore one in `init_fn`, or choose a "
                    "new folder."
                )
        if _format.POINTER in names and not self.read_only:  # Only a complete save writes it.
            logging.warning("The checkpoints of %s were removed. Starting afresh.", self.directory)
        return None

    def restore(self, path: str | os.PathLike[str]) -> str:
        """Loads the checkpoint at `path`, of any run, or raises `CheckpointError` if unusable."""
        self._prepare_to_restore()
        return self._load(self._finder.verified(files.checked("path", path).rstrip("/")))

    def follow(
        self,
        timeout: float | None = None,
        timeout_fn: Callable[[], bool] | None = None,
        last_step: int | None = None,
    ) -> Iterator[str]:
        """Loads each newest checkpoint that another job writes, and yields its path.

        If a checkpoint is damaged, or removed as it is read, this warns and waits for the next.

        Args:
            timeout: The longest wait for a new one, in seconds; None for no limit.
            timeout_fn: Called after each such wait. It returns True to end, or False to wait again.
            last_step: The step to end at, unless the run stops early. By default, it ends at
                whichever checkpoint is marked as final.
        """
        loaded = None
        for _ in self._finder.saves(self._folder_to_read, timeout, timeout_fn):
            try:
                if (found := self._newest()) is None:
                    continue
                path, manifest = found.path, found.manifest
                if (identity := (path, manifest.weights)) != loaded:
                    self._load(found)
                    loaded = identity
                    yield path
            except (Gone, Damaged) as error:
                logging.warning("%s", error)
                continue
            is_last = manifest.final if last_step is None else manifest.step >= last_step
            if is_last or manifest.final == "stopped":
                logging.info("%s is the run's last checkpoint.", path)
                return
            if manifest.final:
                logging.info("Training ended at %s, but was to reach step %d.", path, last_step)

    def _apply_policy(self, key: str, data: ResumableInput) -> None:
        replays = _REPLAYS.setdefault(self._contents.trained_model, {})
        replay = replays.setdefault((os.path.normpath(self.directory), key), Replay())
        data.use_policy(self._workers, replay, restart_input=self._restart_input)

    def _newest(self) -> CheckpointReader | None:
        is_writer = self._saver is not None and self._saver.destination.is_mine
        return self._finder.newest(self._folder_to_read(), sets_aside=is_writer)

    def _folder_to_read(self) -> RunFolder:
        return self._folder.last_stage() if self.read_only else self._folder

    def _prepare_to_restore(self) -> None:
        self.sync()
        if self._count() == self._untrained_at:  # So no callback can have changed a setting.
            self._replay.note_program_values()

    def _load(self, checkpoint: CheckpointReader) -> str:
        path, manifest = checkpoint.path, checkpoint.manifest
        if self._config is not None and manifest.config is not None:
            _hyperparameters.log_config_changes(manifest.config, self._config)
        optimizers = self._contents.optimizer_constants()
        with together(self._workers):
            differences = _hyperparameters.check_optimizers(path, manifest.optimizers, optimizers)
        try:
            _loading.load(checkpoint, self._contents, ignores_others=self.read_only)
        except Mismatch as error:
            raise Mismatch(f"{error}{differences}") from error.__cause__
        values = self._replay.values()
        saved = _migrate.hyperparameter_histories(path, manifest, self._config, values)
        self._replay.restore(path, saved)
        if self._counter is not None and manifest.counter not in (None, self._count()):
            self._counter.assign(manifest.counter)  # It is not part of `state`.
        self._saved_step, self.final = manifest.step, manifest.final
        self._metrics, self._untrained_at = (manifest.step, manifest.metrics), self._count()
        self._restored = manifest.step, self._count()
        self._trigger.restart(self._count() or 0)
        return path

    def _count(self) -> int | None:
        return None if self._counter is None else int(self._counter.numpy())

    def _settled(self) -> RunFolder:
        if self._saver is not None:
            self._saver.wait()
        return self._folder_to_read()

    def _require_saver(self) -> Saver:
        if self._saver is None:
            how = "has `read_only=True`" if self.read_only else "is closed"
            raise ValueError(f"The manager of {self.directory} {how}. Make another one to save.")
        return self._saver
