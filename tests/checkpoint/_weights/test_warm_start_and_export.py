"""Weights come in from every kind of file, and go out in files that their own libraries read."""

import json
import pathlib
import sys

import keras as keras_3
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import orbitlite
from orbitlite import CheckpointError, warm_start
from orbitlite._variables import lazy
from orbitlite.checkpoint import export_weights
from orbitlite.checkpoint._weights import export
from tests.checkpoint.small_runs import source, trainer_of
from tests.checkpoint.test_format_2 import X, saved, stack
from tests.released import programs

RELEASED = pathlib.Path(__file__).parents[2] / "released" / "154cc1d"


def backbone_of(keras):
    layers = keras.layers
    inner = [layers.Dense(4, name="up"), layers.BatchNormalization(), layers.Dropout(0.5)]
    return keras.Sequential([keras.Input((4,)), *inner, layers.Dense(4)], name="backbone")


def classifier(keras, classes=2):
    x = keras.Input((4,))
    model = keras.Model(x, keras.layers.Dense(classes, name="head")(backbone_of(keras)(x)))
    for weight in model.weights:
        weight.assign(np.random.default_rng().uniform(1, 2, weight.shape))
    return model


def same(first, second):
    pairs = zip(first.get_weights(), second.get_weights(), strict=True)
    return all(np.array_equal(*pair) for pair in pairs)


def _exported(name):
    return lambda model, folder: export_weights(model, folder / name) or folder / name


def _by_keras(method, name):
    def write(model, folder):
        model.compile(optimizer="adam", loss="mse", metrics=["mae"])
        model.optimizer.build(model.trainable_variables)
        getattr(model, method)(str(folder / name))
        return folder / name

    return write


WRITERS = {
    "checkpoint": lambda model, folder: saved(folder, model=model),
    "safetensors": _exported("model.safetensors"),
    "a set": _exported("model.safetensors.index.json"),
    "weights.h5": _by_keras("save_weights", "a.weights.h5"),
    "our weights.h5": _exported("a.weights.h5"),
    "keras": _by_keras("save", "a.keras"),
    "old h5": _by_keras("save", "a.h5"),
    "tensorflow": lambda model, folder: tf.train.Checkpoint(net=model).save(folder / "a"),
}


# In.


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize("kind", WRITERS)
def test_each_kind_of_file_loads_whole_or_without_its_head(keras, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(export, "FILE_BYTES", 100)
    first, second, wider = classifier(keras), classifier(keras), classifier(keras, 3)
    path = WRITERS[kind](first, tmp_path)
    report = warm_start(second, path, strict=True)
    assert same(first, second) and report == str(path)
    assert (len(report.loaded), report.skipped, report.missing, report.unused) == (10, [], [], [])

    before = wider.get_weights()
    with pytest.raises(ValueError, match=r"`head/kernel` is .*\[4, 3\] here, but .*\[4, 2\] in it"):
        warm_start(wider, path, strict=False)
    assert all(map(np.array_equal, before, wider.get_weights()))
    report = warm_start(wider, path, skip=["^head/"])
    assert report.skipped == ["head/kernel", "head/bias"]
    assert same(wider.get_layer("backbone"), first.get_layer("backbone"))
    assert np.array_equal(wider.get_weights()[-1], before[-1])


@pytest.mark.parametrize("kind", ["checkpoint", "safetensors", "weights.h5"])
def test_a_backbone_is_found_in_its_classifier_and_the_other_way_round(keras, tmp_path, kind):
    whole, alone, other = classifier(keras), backbone_of(keras), classifier(keras)
    report = warm_start(alone, WRITERS[kind](whole, tmp_path))
    assert same(alone, whole.get_layer("backbone")) and len(report.unused) == 2
    path = WRITERS[kind](alone, tmp_path / "alone" if kind == "checkpoint" else tmp_path)
    with pytest.raises(ValueError, match="it lacks head/kernel, head/bias"):
        warm_start(other, path)
    assert warm_start(other, path, strict=False).missing == ["head/kernel", "head/bias"]
    assert same(alone, other.get_layer("backbone"))


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize("kind", ["checkpoint", "weights.h5", "our weights.h5", "old h5"])
def test_layers_that_changed_places_keep_their_weights(tmp_path, kind):
    first, second = stack(keras_3, "a", "b"), stack(keras_3, "b", "a")
    warm_start(second, WRITERS[kind](first, tmp_path))
    assert all(same(first.get_layer(name), second.get_layer(name)) for name in "ab")


def test_a_backbone_that_is_all_of_its_wrapper_goes_by_names(keras, tmp_path, caplog):
    first, second = stack(keras, "a", "b"), stack(keras, "b", "a")
    warm_start(second, saved(tmp_path, model=keras.Sequential([keras.Input((4,)), first])))
    assert same(first.get_layer("a"), second.get_layer("a")) and not caplog.text


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
def test_an_old_file_fits_a_nested_model_of_which_other_layers_are_frozen(keras, tmp_path):
    first, second = (
        keras.Sequential([keras.Input((4,)), stack(keras, None, None, None)]) for _ in range(2)
    )
    second.layers[0].layers[0].trainable = False
    warm_start(second, WRITERS["old h5"](first, tmp_path))
    assert np.array_equal(first(X), second(X))


def test_wrappers_go_both_ways_through_the_files_of_keras(tmp_path):
    keras, layers, x = keras_3, keras_3.layers, X[:, None]
    first, second, third = (
        keras.Sequential(
            [
                keras.Input((1, 4)),
                layers.Bidirectional(layers.SimpleRNN(2)),
                layers.SpectralNormalization(layers.Dense(2)),
            ]
        )
        for _ in range(3)
    )
    warm_start(second, WRITERS["weights.h5"](first, tmp_path))
    third.load_weights(str(WRITERS["our weights.h5"](second, tmp_path)))
    assert np.array_equal(first(x), third(x))


def test_names_are_changed_in_one_pass_and_all_is_accounted_for(keras, tmp_path, caplog):
    first, second = stack(keras, "a", "b", "old"), stack(keras, "a", "b", "new")
    path = saved(tmp_path, model=first)
    with pytest.raises(ValueError, match="lacks new/kernel, new/bias; the model lacks old/kernel"):
        warm_start(second, source=path, strict=True)
    report = warm_start(second, path, rename={"^a/": "b/", "^b/": "a/"}, strict=False)
    assert same(second.get_layer("a"), first.get_layer("b"))
    assert (report.missing, report.unused) == (
        ["new/kernel", "new/bias"],
        ["old/kernel", "old/bias"],
    )
    assert "Missing: new/kernel, new/bias. Unused: old/kernel, old/bias." in caplog.text
    warm_start(second, path, rename={r"(?i)^OLD/(\w+)": r"new/\1"})
    assert same(second, first)


def test_a_checkpoint_that_differs_in_names_alone_still_loads_by_place(keras, tmp_path, caplog):
    first, second = stack(keras, "a"), stack(keras, "b")
    warm_start(second, path=saved(tmp_path, model=first))
    assert same(first, second) and "`model/b/kernel` from `model/a/kernel`" in caplog.text


@pytest.mark.parametrize("kind", ["trainer", "own_checkpoint"])
def test_warm_start_loads_a_checkpoint_of_the_first_release(keras, kind):
    folder, model = RELEASED / f"{kind}-{keras.__name__}", programs._mlp(keras, 5)
    report = warm_start(model, folder)
    key = "model/0" if kind == "trainer" else "trainer/model-0/.ATTRIBUTES/VARIABLE_VALUE"
    assert np.array_equal(model.get_weights()[0], tf.train.load_variable(folder, key))
    assert len(report.loaded) == len(model.weights)


def test_pytorchs_kernels_are_transposed_and_cast(tmp_path):
    layers = keras_3.layers
    model = keras_3.Sequential(
        [keras_3.Input((5, 5, 2)), layers.Conv2D(3, (2, 4), name="c"), layers.Dense(3, name="d")]
    )
    conv, _, dense, _ = weights = [
        w.astype(tf.bfloat16.as_numpy_dtype) for w in model.get_weights()
    ]
    torch = {"c.weight": conv.transpose(3, 2, 0, 1).copy(), "d.weight": dense.T.copy()}
    safetensors.numpy.save_file(torch, tmp_path / "model.safetensors", {"format": "pt"})
    options = {"rename": {r"\.weight$": "/kernel"}, "strict": False}
    warm_start(model, tmp_path, transpose=["kernel"], **options)
    assert all(map(np.array_equal, model.get_weights(), weights))


def test_lazy_variables_take_their_values_without_an_initializer(keras, tmp_path):
    first = stack(keras, "a", "b")
    with orbitlite.dtensor.lazy_init_scope():
        second = stack(keras, "a", "b")
    warm_start(second, WRITERS["safetensors"](first, tmp_path), skip=["b/"])
    is_empty = [lazy.is_empty(getattr(w, "_value", w)) for w in second.weights]
    assert is_empty == [False, False, True, True] and same(first.layers[0], second.layers[0])


def test_export_and_warm_start_work_on_a_remote_file_system(tmp_path):
    first, second = classifier(keras_3), classifier(keras_3)
    export_weights(first, path := f"ram://{tmp_path.name}/model.safetensors")
    warm_start(second, path)
    assert same(first, second)


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("absent", {}, "There is no checkpoint at .*absent, and no weights"),
        ("a.bin", {}, "a.bin is no kind of weights"),
        *[(f"a.{end}", {}, f"a.{end} cannot be read.*Git LFS") for end in ("safetensors", "keras")],
        ("a.h5", {}, "a.h5 cannot be read"),
        ("run", {"name": "net"}, "`name` is 'net'.*Use one of model"),
        ("run", {"skip": "a"}, "`skip` is 'a'. Use a list"),
        ("run", {"skip": ["("]}, "`skip` has '\\(', which Python's `re` refuses"),
        ("run", {"skip": ["haed"]}, "matches no weight. The nearest paths are"),
        ("run", {"rename": {"(a)/": r"\2"}}, "`re` refuses: invalid group reference"),
        ("run", {"transpose": {"a": "no"}}, "`transpose` is .*Give each pattern True or False"),
        ("run", {"lora_alpha": 0}, "`lora_alpha` is 0. Use a number above 0"),
        ("run", {"rename": ["a"]}, "`rename` is \\['a'\\]. Use a dict"),
        ("run", {"rename": {"^a": "b"}}, "turns both 'a/kernel' and 'b/kernel' into"),
        ("run", {"rename": {"^": "x"}, "strict": False}, "it lacks a/kernel"),
    ],
)
def test_a_bad_source_or_setting_is_named(tmp_path, name, options, message):
    model = stack(keras_3, "a", "b")
    saved(tmp_path / "run", model=model)
    if name.startswith("a."):
        (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises((ValueError, CheckpointError), match=message):
        warm_start(model, tmp_path / name, **options)


def test_a_model_that_is_not_built_is_refused(keras, tmp_path):
    with pytest.raises(ValueError, match="no variables yet. Build it"):
        warm_start(keras.Sequential([keras.layers.Dense(2)]), tmp_path)


# Out.


def test_keras_loads_what_is_exported_from_a_checkpoint_alone(keras, tmp_path):
    first, second = classifier(keras), classifier(keras)
    first.get_layer("backbone").trainable = False
    for model in (first, second):
        model.compile("adam", "mse", metrics=["mae"])
    first.train_on_batch(X, X[:, :2])
    saved(tmp_path, model=first)
    export_weights(tmp_path, tmp_path / "out" / "a.weights.h5")
    second.load_weights(str(tmp_path / "out" / "a.weights.h5"))
    assert np.array_equal(second(X), first(X))
    export_weights(tmp_path, tmp_path / "out" / "a.safetensors", trainable_only=True)
    found = safetensors.numpy.load_file(tmp_path / "out" / "a.safetensors")
    assert found.keys() == {"head/kernel", "head/bias"}
    assert len({file.stat().st_mode for file in tmp_path.glob("out/*")}) == 1
    assert sorted(file.name for file in tmp_path.glob("out/*")) == ["a.safetensors", "a.weights.h5"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["a.weights.h5", "a.safetensors"])
def test_merged_lora_gives_the_outputs_of_the_adapted_model(tmp_path, name, dtype):
    def model():
        layers = keras_3.layers
        return keras_3.Sequential(
            [
                keras_3.Input((3,), dtype="int32"),
                layers.Embedding(5, 4, dtype=dtype),
                layers.Conv1D(4, 2, dtype=dtype),
                layers.EinsumDense("abc,cde->abde", (None, 2, 3), bias_axes="de", dtype=dtype),
                layers.Dense(2, dtype=dtype),
            ]
        )

    adapted, plain, x = model(), model(), np.array([[0, 3, 4]])
    for layer in adapted.layers:
        layer.enable_lora(2, lora_alpha=3, b_initializer="random_normal")
    export_weights(saved(tmp_path, model=adapted), tmp_path / name, merge_lora=True)
    plain.load_weights(tmp_path / name) if "h5" in name else warm_start(plain, tmp_path / name)
    outputs = [np.float32(each(x)) for each in (plain, adapted)]
    np.testing.assert_allclose(*outputs, atol=1e-6 if dtype == "float32" else 2e-3)


def test_a_quantised_model_goes_both_ways_through_keras(tmp_path):
    first, second, third = models = [stack(keras_3, "a", "b") for _ in range(3)]
    for model in models:
        model.quantize("int8")
    export_weights(first, tmp_path / "a.weights.h5")
    second.load_weights(tmp_path / "a.weights.h5")
    second.save_weights(tmp_path / "b.weights.h5")
    warm_start(third, tmp_path / "b.weights.h5")
    assert same(first, second) and same(first, third)
    first.layers[0].enable_lora(2)
    with pytest.raises(ValueError, match="cannot be merged into the quantised a/kernel"):
        export_weights(first, tmp_path / "a.weights.h5")


@pytest.mark.costly
def test_averages_are_exported_and_start_from_warm_started_weights(keras, tmp_path):
    first, second = (trainer_of(keras, source(), ema_decay=0.5, seed=seed) for seed in (0, 1))
    first.train(2)
    with orbitlite.CheckpointManager(tmp_path, first) as manager:
        manager.save()
    with first.averaged_weights():
        expected = first.model.get_weights()
    for origin in (first, tmp_path):
        export_weights(origin, tmp_path / "a.safetensors", averages=True)
        warm_start(second, tmp_path / "a.safetensors")
        assert all(map(np.array_equal, second.model.get_weights(), expected))
        assert all(np.array_equal(*pair) for pair in second.averages)


def test_sharded_safetensors_have_the_index_that_their_readers_expect(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "FILE_BYTES", 80)
    export_weights(stack(keras_3, "a", "b"), tmp_path / "m.safetensors.index.json")
    index = json.loads((tmp_path / "m.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": 160}
    assert index["weight_map"]["b/bias"] == "m-00002.safetensors"
    assert safetensors.numpy.load_file(tmp_path / "m-00001.safetensors").keys() == {
        "a/kernel",
        "a/bias",
    }


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("a.npz", {}, "`path` is .*a.npz'. End it in"),
        ("a.weights.h5", {"trainable_only": True}, "Keras's files need them all"),
        ("a.safetensors", {"averages": True}, "there are none. Train with `ema_decay`"),
        ("a.safetensors", {"merge_lora": True}, "no layer has an adapter"),
        ("a.weights.h5", {"name": "model/a"}, "Keras's place for kernel, bias is not known"),
        ("file/a.safetensors", {}, "Cannot write to"),
    ],
)
def test_a_bad_export_is_named_and_writes_nothing(tmp_path, name, options, message):
    path = saved(tmp_path / "run", model=stack(keras_3, "a"))
    (tmp_path / "file").touch()
    with pytest.raises((ValueError, CheckpointError), match=message):
        export_weights(path, tmp_path / name, **options)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["file", "run"]


def test_a_missing_safetensors_extra_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    with pytest.raises(ImportError, match=r"pip install 'orbitlite\[safetensors\]'"):
        export_weights(stack(keras_3, "a"), tmp_path / "a.safetensors")
