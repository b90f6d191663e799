"""What each process of a parameter-server cluster runs. The chief prints its results."""

import importlib
import json

import pytest

import orbitlite
from tests.conformance import scenarios
from tests.reporting import runs

strategy = orbitlite.distribute.get_strategy("parameter_server", connect_timeout=120)
results = {}
for name in ("tf_keras", "keras"):
    keras = importlib.import_module(name)
    with strategy.scope():
        model, optimizer = scenarios.mlp(keras), keras.optimizers.Adam(0.03)
    arrays = (scenarios.FEATURES, scenarios.FEATURES[:, :2] / 2)
    data = orbitlite.data.ArraySource(arrays, 8, shuffle=True, repeat=True)
    loss = keras.losses.MeanSquaredError()
    saving = {"recompute": "auto", "memory_limit": "10MiB"} if name == "keras" else {}
    options = orbitlite.TrainerOptions(**saving)
    trainer = orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy, options=options)
    held_out = orbitlite.data.ArraySource(arrays, 8)
    evaluator = orbitlite.Evaluator(model, loss, held_out, strategy=strategy)
    metrics = [orbitlite.metrics.OverAllExamples(lambda labels, _: labels, "labels")]
    listed = orbitlite.Evaluator(model, loss, held_out, strategy=strategy, metrics=metrics)
    before = evaluator.evaluate(-1)["loss"]
    for steps in (100, 50):
        trainer.train(steps)
    results[name] = {
        "steps": [int(trainer.global_step.numpy()), int(optimizer.iterations.numpy())],
        "losses": [float(before), float(evaluator.evaluate(-1)["loss"])],
        "is_in_order": listed.evaluate()["labels"].tolist() == arrays[1].tolist(),
        "diagnostics": trainer.diagnostics(),
    }
with pytest.raises(ValueError, match="ParameterServerStrategy.* cannot split slots"):
    runs.trainer_for(keras, data, strategy=strategy, shard_optimizer=True)
starved = runs.trainer_for(keras, runs.slow_batches(0.5), strategy=strategy)
controller, listener = runs.controller_for(starved, steps_per_loop=2)
controller.train(4)
results[name]["diagnostics"]["waited"] = listener.loops[4]["seconds/input"]
print("RESULTS", json.dumps(results))
