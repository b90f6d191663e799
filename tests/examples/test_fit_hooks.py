import numpy as np
import pytest
import tensorflow as tf
from sklearn import datasets

from examples import fit_hooks


@pytest.mark.thorough
def test_fit_hooks_resumes_and_exports_its_most_accurate_model(tmp_path):
    first = fit_hooks.main(str(tmp_path), epochs=1)
    history = fit_hooks.main(str(tmp_path), epochs=3)
    # A rate never comes out the same twice, so the first epoch was not run again.
    assert history["steps_per_second"][:1] == first["steps_per_second"]
    assert len(history["loss"]) == 3

    (export,) = tmp_path.glob("export-*")
    pixels, labels = (array[-360:] for array in datasets.load_digits(return_X_y=True))
    loaded = tf.saved_model.load(str(export))
    logits = loaded.signatures["serving_default"](tf.cast(pixels / 16, "float32"))["logits"]
    accuracy = np.mean(np.argmax(logits, axis=1) == labels)
    assert 0.8 < accuracy == pytest.approx(max(history["val_accuracy"]))
