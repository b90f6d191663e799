"""Training runs whose results must not depend on the strategy, the Keras or the plan.

Each takes those three, and returns NumPy values by name. Several features share a run, since
tracing and compiling is what takes the time.
"""

import numpy as np
import tensorflow as tf

import orbitlite

RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(6, size=(17, 2), dtype=np.int32)
FEATURES = RANDOM.normal(size=(29, 3)).astype(np.float32)
TARGETS = RANDOM.normal(size=(29, 2)).astype(np.float32)
# In batches of 8: an ordinary one, one whose weights are all zero, and one of a single example.
WEIGHTS = np.array([*RANDOM.uniform(0.5, 2, 8), *[0] * 8, 1.5], np.float32)
L2, ACTIVITY_L1, LEARNING_RATE = 0.03, 0.02, 0.1


def initial_weights(shapes):
    random = np.random.default_rng(1)
    return [random.normal(0, 0.5, shape).astype(np.float32) for shape in shapes]


def seeded(model):
    variables = model.trainable_variables
    for variable, value in zip(variables, initial_weights(v.shape for v in variables), strict=True):
        variable.assign(value)
    return model


def batches(arrays, sizes):
    """Returns a dataset of consecutive batches of those sizes."""
    ends = np.cumsum(sizes)
    tensors = tf.nest.map_structure(tf.constant, arrays)
    return tf.data.Dataset.from_tensor_slices((ends - sizes, ends)).map(
        lambda start, stop: tf.nest.map_structure(lambda array: array[start:stop], tensors)
    )


def copies_of(strategy, variable):
    """Returns the value of each device's copy."""
    variable = variable if isinstance(variable, tf.Variable) else variable.value
    return np.stack([copy.numpy() for copy in strategy.experimental_local_results(variable)])


def weights_of(strategy, model):
    """Returns the weights in one vector, having checked that all copies of each are the same."""
    copies = [copies_of(strategy, variable) for variable in model.weights]
    for each in copies:
        np.testing.assert_array_equal(each, np.broadcast_to(each[0], each.shape))
    return np.concatenate([each[0].ravel() for each in copies]).astype(np.float32)


def mlp(keras, dtype="float32"):
    layers = [keras.layers.Dense(4, "tanh", dtype=dtype), keras.layers.Dense(2, dtype=dtype)]
    return seeded(keras.Sequential([keras.Input((3,)), *layers]))


def uneven_batches(keras, strategy, plan, activity_l1=ACTIVITY_L1):
    """Sparse gradients, regularisers, zero weights, and replicas that get no example."""
    data = tf.data.Dataset.from_tensor_slices((TOKENS, TARGETS[:17], WEIGHTS)).batch(8)
    with strategy.scope():
        dense = keras.layers.Dense(
            2,
            kernel_regularizer=keras.regularizers.L2(L2),
            activity_regularizer=keras.regularizers.L1(activity_l1),
        )
        layers = [keras.layers.Embedding(6, 3), keras.layers.GlobalAveragePooling1D(), dense]
        model = seeded(keras.Sequential([keras.Input((2,), dtype="int32"), *layers]))
        optimizer = keras.optimizers.SGD(LEARNING_RATE)

    def settings():
        return {"strategy": strategy, "metrics": [keras.metrics.MeanAbsoluteError("mae")]}

    loss, options = keras.losses.MeanSquaredError(), orbitlite.TrainerOptions(plan=plan)
    trainer = orbitlite.Trainer(model, optimizer, loss, data, options=options, **settings())
    trained = trainer.train(-1)
    evaluated = orbitlite.Evaluator(model, loss, data, plan=plan, **settings()).evaluate(-1)
    return {
        "weights": weights_of(strategy, model),
        "steps": trainer.global_step.numpy(),
        "train": np.array([trained["loss"], trained["mae"]]),
        "eval": np.array([evaluated["loss"], evaluated["mae"]]),
        "predictions": orbitlite.predict(model, TOKENS, strategy=strategy, batch_size=8),
    }


def accumulated(keras, strategy, plan, sizes=(4, 4, 4, 7, 1, 4, 4, 1), window=3):
    """Unequal batches and a short last window, with AdamW, a schedule, clipping and averages."""
    data = batches((FEATURES, TARGETS), sizes)
    with strategy.scope():
        model = mlp(keras)
        schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.7)
        # A large epsilon lets the gradient's size, and so the clipping, show in the update.
        optimizer = keras.optimizers.AdamW(schedule, weight_decay=0.1, epsilon=0.1)
    loss = keras.losses.MeanSquaredError()
    options = orbitlite.TrainerOptions(
        plan=plan, accumulation_steps=window, clip_norm=0.5, ema_decay=0.6
    )
    trainer = orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy, options=options)
    result = trainer.train(-1)
    with trainer.averaged_weights():
        averages = weights_of(strategy, model)
    return {
        "weights": weights_of(strategy, model),
        "averages": averages,
        "steps": np.array([trainer.global_step.numpy(), optimizer.iterations.numpy()]),
        "loss": result["loss"],
    }


def overflowing(keras, strategy, plan):
    """In float16, the last example of the second batch overflows. No replica applies that."""
    targets = TARGETS[:24].copy()
    targets[15] = 1e6
    data = tf.data.Dataset.from_tensor_slices((FEATURES[:24], targets)).batch(8, True)
    with strategy.scope():
        model = mlp(keras, "mixed_float16")
        inner = keras.optimizers.SGD(LEARNING_RATE)
        optimizer = keras.mixed_precision.LossScaleOptimizer(inner, initial_scale=256.0)
    options = orbitlite.TrainerOptions(plan=plan)
    loss = keras.losses.MeanSquaredError()
    trainer = orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy, options=options)
    trainer.train(3)
    scale = optimizer.dynamic_scale if hasattr(optimizer, "dynamic_scale") else optimizer.loss_scale
    return {
        "weights": weights_of(strategy, model),
        "steps": np.array([trainer.global_step.numpy(), inner.iterations.numpy()]),
        "scale": scale.numpy(),
    }


def in_bfloat16(keras, strategy, plan):
    """Mixed precision that needs no scale."""
    data = tf.data.Dataset.from_tensor_slices((FEATURES, TARGETS)).batch(8, True)
    with strategy.scope():
        model, optimizer = mlp(keras, "mixed_bfloat16"), keras.optimizers.SGD(LEARNING_RATE)
    options = orbitlite.TrainerOptions(plan=plan)
    loss = keras.losses.MeanSquaredError()
    orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy, options=options).train(3)
    return {"weights": weights_of(strategy, model)}


def dropped(keras, strategy, plan, seed=0):
    """Returns the dropout mask of each example of two steps, and BatchNorm's mean after them.

    Example `i` is the `i`th unit vector, so row `i` of the kernel's gradient is its mask.
    """
    with strategy.scope():
        dense = keras.layers.Dense(64, use_bias=False, kernel_initializer="zeros")
        norm = keras.layers.BatchNormalization(momentum=0.5, center=False, scale=False)
        inputs = keras.Input((8,))
        model = keras.Model(inputs, [keras.layers.Dropout(0.5)(dense(inputs)), norm(inputs)])
        optimizer = keras.optimizers.SGD(1.0)
    data = tf.data.Dataset.from_tensor_slices((np.eye(8, dtype=np.float32), np.zeros(8)))
    losses = [lambda _, outputs: tf.reduce_sum(outputs, axis=1), None]
    options = orbitlite.TrainerOptions(plan=plan, seed=seed)
    orbitlite.Trainer(
        model, optimizer, losses, data.batch(4, True), strategy=strategy, options=options
    ).train(2)
    weights_of(strategy, model)
    return {"masks": dense.kernel.numpy() != 0, "mean": norm.moving_mean.numpy()}


ALL = (uneven_batches, accumulated, overflowing, in_bfloat16, dropped)
