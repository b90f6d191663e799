"""A Trainer's variable table gives each variable a stable path, a role and an owner."""

import pytest

import orbitlite
from tests.conformance.scenarios import FEATURES, TARGETS

DATA = orbitlite.data.ArraySource((FEATURES, TARGETS), 8)


def table_of(keras, optimizer, strategy):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = keras.Sequential([keras.layers.Dense(3), keras.layers.Dense(3)])
            self.top = keras.layers.Dense(2, use_bias=False, name="head")

        def call(self, x):
            return self.top(self.body(x))

    with strategy.scope():
        model, optimizer = Model(), optimizer()
    options = orbitlite.TrainerOptions(ema_decay=0.5)
    loss = keras.losses.MeanSquaredError()
    trainer = orbitlite.Trainer(model, optimizer, loss, DATA, strategy=strategy, options=options)
    return trainer.checkpointed_variables()


@pytest.mark.parametrize(("name", "slots"), [("Adam", 2), ("Adagrad", 1), ("legacy.Adam", 2)])
def test_the_table_gives_each_variable_a_stable_path_a_role_and_an_owner(
    keras, strategy_of, name, slots
):
    is_legacy = "legacy" in name and keras.__name__ == "tf_keras"
    kind = getattr(keras.optimizers.legacy if is_legacy else keras.optimizers, name.split(".")[-1])
    table, later = (table_of(keras, kind, strategy_of(replicas)) for replicas in (1, 2))
    entries = table.entries()
    assert [(entry.key, id(entry.variable)) for entry in entries] == [
        (key, id(variable)) for key, variable in table.items()
    ]
    assert [entry.path for entry in entries] == [entry.path for entry in later.entries()]
    assert len({entry.path for entry in entries}) == len(entries)

    weights = [entry for entry in entries if entry.role == "weight"]
    assert sorted(entry.path for entry in weights) == [
        "model/body/dense/bias",
        "model/body/dense/kernel",
        "model/body/dense_1/bias",
        "model/body/dense_1/kernel",
        "model/head/kernel",
    ]
    for weight in weights:
        owned = [entry for entry in entries if entry.owner is weight]
        assert sorted(entry.role for entry in owned) == ["average"] + ["slot"] * slots
        assert all(entry.variable.shape == weight.variable.shape for entry in owned)
        assert all(weight.path in entry.path for entry in owned)
    rest = [entry for entry in entries if entry.role != "weight" and entry.owner is None]
    assert {entry.role for entry in rest} == {"counter"}
    assert "global_step" in [entry.path for entry in rest]
