"""The base class of orbitlite's own callbacks."""

from typing import Any

from orbitlite._compat.callbacks import calling_list, count_updates, ignore


class StepCallback:
    """A base callback that tells `after_steps` how many steps each train function call ran."""

    model: Any = None
    params: Any = None
    needs_each_batch = False
    _supports_tf_logs = True  # Or tf_keras would wait for the device after each step.

    def set_model(self, model: Any) -> None:
        self.model = model

    def set_params(self, params: Any) -> None:
        self.params = params

    on_train_begin = on_train_end = on_epoch_begin = on_epoch_end = ignore
    on_test_begin = on_test_end = on_predict_begin = on_predict_end = ignore
    on_batch_begin = on_batch_end = on_test_batch_begin = on_test_batch_end = ignore
    on_predict_batch_begin = on_predict_batch_end = ignore

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._first_batch, self._updates = batch, count_updates(self.model)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        steps, length = batch + 1 - self._first_batch, self.params.get("steps")
        if self._updates is not None and (length is None or batch >= length):
            updates = (count_updates(self.model) or 0) - self._updates
            steps = updates if 0 < updates < steps else steps
        self.after_steps(steps, batch, logs or {})

    def after_steps(self, steps: int, batch: int, logs: dict[str, Any]) -> None:
        """Hook for subclasses: one train function call ran `steps` steps, up to index `batch`."""

    def move(self, *, to_end: bool) -> None:
        """Makes this callback the first or the last in the `CallbackList` that is calling it."""
        if (calling := calling_list(self)) is not None:
            others = [callback for callback in calling.callbacks if callback is not self]
            # A new list, since Keras is iterating over the old one.
            calling.callbacks = [*others, self] if to_end else [self, *others]

    def _implements_train_batch_hooks(self) -> bool:
        return True

    _implements_test_batch_hooks = _implements_train_batch_hooks

    def _implements_predict_batch_hooks(self) -> bool:
        return False
