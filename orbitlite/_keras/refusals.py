"""Everything that `model.fit` accepts and `orbitlite.fit` refuses, each with its remedy."""

import enum


class Refused(ValueError):
    """An unsupported use of `orbitlite.fit`. It never triggers the fallback to Keras's function."""


class Refusal(enum.Enum):
    """The uses that `model.fit` accepts and `orbitlite.fit` rejects, as (description, remedy)."""

    ENDLESS = (
        "Data without an end, and no count of its steps",
        "Set `steps_per_epoch` or `validation_steps`",
    )
    ONE_PASS = (
        "A generator that the first of several epochs would use up",
        "Pass `orbitlite.data.Batches(generator_function)`, or set `steps_per_epoch` or "
        "`validation_steps`",
    )
    ONLY_ON_PREEMPTION = (
        "A `BackupAndRestore` that saves only before a preemption",
        "Pass a `model_dir`",
    )
    BATCH_HOOKS = (
        "A callback that needs each batch on parameter servers, where only one worker would work "
        "at a time",
        "Set `steps_per_loop`, the most steps between two calls of its hooks",
    )
    RESUME = ("The callback `orbitlite.callbacks.Resume`", "Pass a `model_dir`")
    OPTIONS = (
        "`options` that change the step, or another `strategy` than the model's, with a model "
        "that only its own train function can run",
        "Leave them out, or remove what the engine cannot take",
    )
    RANDOM_LAYERS = (
        "Saving a model of tf_keras with dropout that only its own train function can run, as it "
        "would draw other masks after a restart",
        "Accept that with `options=TrainerOptions(exact_resume=False)`",
    )
    CHUNKS = (
        "`ChunkedCrossentropy` with a step of the model's own, which holds the whole logits",
        "Drop the override, or use `SparseCategoricalCrossentropy`",
    )
    PADDING = (
        "Batches of several sizes on a TPU, with a step of the model's own, which would take "
        "padding for data",
        "Use `drop_remainder=True`, or arrays whose length divides by `batch_size`",
    )
    METRIC_STATE = (
        "A metric whose state does not add up over replicas, such as a running maximum, in a step "
        "of the model's own",
        "Pass it to `compile` and drop the override, or accept the sum of the replicas' states "
        'with `loss_scope="shard"`',
    )

    def error(self, case: str) -> Refused:
        """Builds the exception to raise. `case` names the offending part of the user's call."""
        what, instead = self.value
        return Refused(f"{case}. Refused: {what}. {instead}.")
