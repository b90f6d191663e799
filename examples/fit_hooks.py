"""An ordinary `model.fit` on handwritten digits, made ready for long runs by three callbacks.

Stop it with Ctrl-C and start it again: it goes on, with EarlyStopping's patience and the learning
rate as they were. The most accurate model so far is always there as a SavedModel.

    python examples/fit_hooks.py /tmp/digits
"""

import os
import sys

import keras
import tensorflow as tf
from sklearn import datasets

from orbitlite import actions, callbacks


def export_if_best(model: keras.Model, model_dir: str) -> actions.ConditionalAction:
    """Returns an action, of the kind that a Controller takes."""
    serve = tf.function(lambda pixels: {"logits": model(pixels)})
    signature = serve.get_concrete_function(tf.TensorSpec([None, 64], name="pixels"))
    files = actions.ExportFileManager(os.path.join(model_dir, "export"), max_to_keep=1)
    best = actions.NewBestMetric("accuracy", filename=os.path.join(model_dir, "best.json"))
    export = actions.ExportSavedModel(model, files, signature)
    return actions.ConditionalAction(best.test, [export, best.commit])


def main(model_dir: str, epochs: int = 100) -> dict[str, list]:
    """Trains until the held-out loss stalls, and returns the history of the whole run."""
    pixels, labels = datasets.load_digits(return_X_y=True)
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(64, activation="relu"), keras.layers.Dense(10)]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])

    return model.fit(
        pixels / 16,
        labels,
        epochs=epochs,
        validation_split=0.2,
        verbose=2,
        callbacks=[
            keras.callbacks.ReduceLROnPlateau(patience=3),
            keras.callbacks.EarlyStopping(patience=6, restore_best_weights=True),
            callbacks.Resume(model_dir),
            callbacks.RunActions(export_if_best(model, model_dir)),
            callbacks.Throughput(),
        ],
    ).history


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"Usage: python {sys.argv[0]} MODEL_DIR")
    main(sys.argv[1])
