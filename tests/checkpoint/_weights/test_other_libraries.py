"""`warm_start` reads a file as its own library meant it, or stops and names the remedy."""

import h5py
import keras as keras_3
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
import tf_keras

from orbitlite import CheckpointError, warm_start
from orbitlite.checkpoint import export_weights
from tests.checkpoint._weights.test_warm_start_and_export import WRITERS, same
from tests.checkpoint.test_format_2 import X, saved, stack, two_tables

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
FLOAT8 = tf.experimental.float8_e4m3fn.as_numpy_dtype


def assert_same_outputs(first, second, x=X):
    np.testing.assert_allclose(first(x), second(x), rtol=1e-5, atol=1e-6)


# Keras.


def test_a_layer_that_spans_two_shards_keeps_its_name(tmp_path):
    first, second = stack(keras_3, "a", "b"), stack(keras_3, "b", "a")
    first.save_weights(tmp_path / "a.weights.json", max_shard_size=70 / 2**30)
    warm_start(second, tmp_path / "a.weights.json", strict=True)
    assert len([*tmp_path.glob("*.h5")]) == 4
    assert all(same(first.get_layer(name), second.get_layer(name)) for name in "ab")


def test_the_saved_model_of_keras_3s_export_loads_unless_layers_were_swapped(tmp_path):
    def model(*names):
        dense = [keras_3.layers.Dense(3, name=name) for name in names]
        others = keras_3.layers.Dropout(0.5), keras_3.layers.BatchNormalization()
        return keras_3.Sequential([keras_3.Input((3,)), dense[0], *others, dense[1]])

    first, second = model("a", "b"), model("a", "b")
    first.export(tmp_path, verbose=False)
    warm_start(second, tmp_path, strict=True)
    np.testing.assert_equal(second.get_weights(), first.get_weights())
    with pytest.raises(CheckpointError, match="rename"):
        warm_start(model("b", "a"), tmp_path)


@pytest.mark.parametrize("kind", ["StringLookup", "TextVectorization"])
def test_an_adapted_tf_idf_lookup_goes_both_ways(keras, tmp_path, kind):
    def model(count):
        lookup = getattr(keras.layers, kind)(output_mode="tf_idf")
        lookup.adapt(tf.constant([["a"]] * count + [["b"]]))
        x = keras.Input((1,), dtype="string")
        return keras.Model(x, keras.layers.Dense(2)(lookup(x)))

    first, second, third, words = model(2), model(9), model(30), tf.constant([["a"], ["b"]])
    first.save_weights(path := f"{tmp_path}/a.weights.h5")
    warm_start(second, path, strict=True)
    assert_same_outputs(first, second, words)
    export_weights(saved(tmp_path / "run", model=first), path)
    third.load_weights(path)
    assert_same_outputs(first, third, words)


def test_a_tf_idf_lookup_that_is_not_adapted_yet_is_no_misfit(keras, tmp_path):
    first, second = stack(keras, "a"), stack(keras, "a")
    holders = [keras.Model() for _ in range(2)]
    for holder, inner in zip(holders, (first, second), strict=True):
        holder.inner, holder.built = inner, True
        holder.lookup = keras.layers.StringLookup(output_mode="tf_idf")
    holders[0].lookup.set_vocabulary(["a", "b"], [1.0, 2.0])
    holders[0].save_weights(path := f"{tmp_path}/a.weights.h5")
    warm_start(holders[1], path, strict=True)
    assert np.array_equal(holders[1].lookup.idf_weights, holders[0].lookup.idf_weights)


@pytest.mark.parametrize("kind", ["weights.h5", "our weights.h5", "tensorflow"])
def test_a_users_names_are_not_taken_for_those_of_adapters_or_metrics(keras, tmp_path, kind):
    class Gate(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.lora_gain = self.add_weight(name="lora_gain", shape=(4,), initializer="uniform")
            self.shift = self.add_weight(name="shift", shape=(4,), initializer="uniform")

        def call(self, x):
            return x * self.lora_gain + self.shift

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.gate, self.head_metrics = Gate(), keras.layers.Dense(2)
            self.my_optimizer = keras.layers.Dense(2)

        def call(self, x):
            return self.my_optimizer(self.head_metrics(self.gate(x)))

    first, second = Net(), Net()
    assert not np.allclose(first(X), second(X))
    assert len(warm_start(second, WRITERS[kind](first, tmp_path), strict=True).loaded) == 6
    assert_same_outputs(first, second)


def test_a_layer_may_be_called_as_the_optimizer_is(tmp_path):
    first, second = (stack(keras_3, "optimizer", "adam") for _ in range(2))
    first.compile(keras_3.optimizers.Adam(name="adam"), "mse")
    first.save_weights(tmp_path / "a.weights.h5")
    warm_start(second, tmp_path / "a.weights.h5", strict=True)
    assert same(first, second)


@pytest.mark.parametrize("shape", [[None], None])
def test_a_metric_that_grows_does_not_fail_the_save_or_the_export(tmp_path, shape):
    class Collecting(tf_keras.metrics.MeanSquaredError):
        def __init__(self):
            super().__init__()
            self.seen = tf.Variable([0.0], trainable=False, shape=tf.TensorShape(shape))

    first, second = models = [stack(tf_keras, "a") for _ in range(2)]
    for model in models:
        model.compile("sgd", "mse", metrics=[Collecting()], run_eagerly=True)
        model.test_on_batch(X, X)
    export_weights(saved(tmp_path / "run", model=first), tmp_path / "a.weights.h5")
    second.load_weights(tmp_path / "a.weights.h5")
    assert_same_outputs(first, second)


def test_a_layer_that_keras_saves_but_does_not_list_goes_both_ways(tmp_path):
    first, second, third = models = [stack(keras_3, "a") for _ in range(3)]
    for model in models:
        object.__setattr__(model, "teacher", stack(keras_3, "t"))
        model.teacher.layers[0].bias.assign(np.random.default_rng().normal(size=4))
    warm_start(second, WRITERS["weights.h5"](first, tmp_path), strict=True)
    third.load_weights(WRITERS["our weights.h5"](second, tmp_path))
    assert same(first.teacher, third.teacher)


def test_a_layer_that_fails_to_load_itself_leaves_all_weights_as_they_were(keras, tmp_path):
    class Fussy(keras.layers.Dense):
        def load_own_variables(self, store):
            self.kernel.assign(store["0"])
            self.bias.assign(store["absent"])

    first, second = (
        keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), Fussy(2, name="fussy")])
        for _ in range(2)
    )
    path, before = WRITERS["weights.h5"](first, tmp_path), second.get_weights()
    with pytest.raises(CheckpointError, match="the layer `fussy` raised KeyError.*in `skip`"):
        warm_start(second, path)
    assert all(map(np.array_equal, before, second.get_weights()))
    assert warm_start(second, path, skip=["^fussy/"]).skipped == ["fussy/kernel", "fussy/bias"]
    assert same(first.layers[0], second.layers[0])


# Places.


@pytest.mark.parametrize(
    "keras, kind",
    [(tf_keras, k) for k in ("weights.h5", "keras", "tensorflow")]
    + [(keras_3, k) for k in ("weights.h5", "old h5", "checkpoint", "safetensors")],
)
def test_a_spare_layer_that_would_fit_in_anothers_place_must_be_named(keras, tmp_path, kind):
    longer, shorter = stack(keras, None, None, None), stack(keras, None, None)
    with pytest.raises(CheckpointError, match="would fit where others did.*in `skip`") as error:
        warm_start(shorter, path := WRITERS[kind](longer, tmp_path), strict=False)
    spare = str(error.value).partition(", and ")[2].partition(",")[0].rpartition("/")[0]
    warm_start(shorter, path, skip=[f"^{spare}/"])
    assert all(map(same, shorter.layers, longer.layers))

    with pytest.raises(CheckpointError, match="dense_2/kernel, dense_2/bias, which found no"):
        warm_start(longer, path := WRITERS[kind](shorter, tmp_path), strict=False)
    assert len(warm_start(longer, path, skip=["^dense_2/"]).loaded) == 4


@pytest.mark.parametrize("kind", ["weights.h5", "tensorflow"])
def test_a_spare_layer_of_other_shapes_is_not_ambiguous(tmp_path, kind):
    whole, part = stack(tf_keras, None, None), stack(tf_keras, None, None)
    whole.add(tf_keras.layers.Dense(3))
    assert len(warm_start(part, WRITERS[kind](whole, tmp_path), strict=False).unused) == 2
    assert all(map(same, part.layers, whole.layers))


@pytest.mark.parametrize("names", [("item", "user"), ("item_table", "user_table")])
@pytest.mark.parametrize(
    "kind, saved_as",
    [("keras", "layers/dense{}/"), ("tensorflow", "layer_with_weights-{}/")],
)
def test_layers_of_one_shape_that_may_have_changed_places_are_refused(
    tmp_path, kind, saved_as, names
):
    first, second = stack(tf_keras, "user", "item"), stack(tf_keras, *names)
    with pytest.raises(CheckpointError, match=f"`{names[0]}/kernel` has the place of `user`"):
        warm_start(second, path := WRITERS[kind](first, tmp_path))
    one, other = map(saved_as.format, ["", "_1"] if kind == "keras" else [0, 1])
    warm_start(second, path, rename={one: other, other: one})
    assert all(map(same, first.layers, second.layers[::-1]))


@pytest.mark.parametrize("kind", ["weights.h5", "old h5"])
def test_a_renamed_layer_goes_by_its_place_unless_shapes_allow_two(tmp_path, kind):
    first = stack(keras_3, "a", "b")
    warm_start(second := stack(keras_3, "a", "c"), path := WRITERS[kind](first, tmp_path))
    assert same(first, second)
    with pytest.raises(CheckpointError, match="it lacks c/kernel"):
        warm_start(second, path, strict=True)
    with pytest.raises(CheckpointError, match="`x/kernel` has the place of `a`.*`rename`"):
        warm_start(stack(keras_3, "x", "y"), path)


def test_unnamed_layers_that_were_made_in_another_order_are_refused(keras, tmp_path):
    path = saved(tmp_path, model=two_tables(keras))
    with pytest.raises(CheckpointError, match="they may have changed places"):
        warm_start(two_tables(keras, swapped=True), path)


# LoRA.


def adapted(alpha, b_initializer="random_normal"):
    model = stack(keras_3, "a", "b")
    for layer in model.layers:
        layer.enable_lora(2, lora_alpha=alpha, b_initializer=b_initializer)
    return model


@pytest.mark.parametrize("kind", ["weights.h5", "keras", "our weights.h5", "merged safetensors"])
def test_a_merged_file_loads_into_a_model_with_lora_which_can_still_learn(tmp_path, kind):
    first, second, path = adapted(8), adapted(3), tmp_path / "a.safetensors"
    if kind in WRITERS:
        path = WRITERS[kind](first, tmp_path)
    else:
        export_weights(first, path, merge_lora=True)
    report = warm_start(second, path, strict=True)
    assert_same_outputs(first, second)
    assert report.reset == ["a/lora_kernel_b", "b/lora_kernel_b"] and not report.missing
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(second(X))
    assert np.any(tape.gradient(loss, second.layers[0].lora_kernel_b))


def test_the_adapter_of_a_layer_that_loads_itself_can_still_learn(tmp_path):
    class Own(keras_3.layers.Dense):
        def load_own_variables(self, store):
            super().load_own_variables(store)

    first, second = (keras_3.Sequential([keras_3.Input((4,)), Own(4, name="a")]) for _ in range(2))
    second.layers[0].enable_lora(2, b_initializer="random_normal")
    report = warm_start(second, WRITERS["weights.h5"](first, tmp_path), strict=True)
    assert_same_outputs(first, second)
    assert report.reset == ["a/lora_kernel_b"] and {*report.loaded} == {"a/kernel", "a/bias"}
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(second(X))
    assert np.any(tape.gradient(loss, second.layers[0].lora_kernel_b))


@pytest.mark.parametrize("kind", ["checkpoint", "safetensors", "a set", "old h5"])
def test_adapters_have_the_same_effect_under_another_alpha(tmp_path, kind):
    first, second = adapted(8), adapted(None)
    warm_start(second, WRITERS[kind](first, tmp_path))
    assert_same_outputs(first, second)


def test_adapters_alone_keep_their_effect_and_need_an_alpha_where_none_is_recorded(tmp_path):
    first, second, third = adapted(8), adapted(1), adapted(1)
    export_weights(first, path := tmp_path / "a.safetensors", trainable_only=True)
    for model in (second, third):
        for own, theirs in zip(model.layers, first.layers, strict=True):
            own._kernel.assign(theirs._kernel)
    warm_start(second, path, strict=False)
    assert_same_outputs(first, second)

    safetensors.numpy.save_file(
        safetensors.numpy.load_file(path), path := f"{tmp_path}/b.safetensors"
    )
    with pytest.raises(CheckpointError, match="does not record the `lora_alpha`.*Pass the"):
        warm_start(third, path, strict=False)
    warm_start(third, path, strict=False, lora_alpha=8)
    assert_same_outputs(first, third)


# Types.


def test_types_that_no_weight_takes_can_be_skipped_and_8_bit_floats_are_cast(tmp_path):
    model, path = stack(keras_3, "a"), tmp_path / "a.safetensors"
    kernel = np.arange(16).reshape(4, 4).astype(FLOAT8)
    arrays = {"a/kernel": kernel, "a/bias": np.ones(4, "float32"), "c": np.ones(2, "complex64")}
    safetensors.numpy.save_file({**arrays, "e": np.ones(2, FLOAT8)}, path)
    # A type that TensorFlow lacks.
    path.write_bytes(
        path.read_bytes().replace(b'"e":{"dtype":"F8_E4M3"', b'"e":{"dtype":"F8_E8M0"')
    )
    assert sorted(warm_start(model, path, skip=["^[ce]$"]).skipped) == ["c", "e"]
    assert np.array_equal(model.get_weights()[0], np.float32(kernel))
    with pytest.raises(CheckpointError, match=r"`e` is F8_E8M0 of shape \[2\]"):
        warm_start(model, path, rename={"^e$": "a/bias", "^a/bias": "gone"}, strict=False)

    safetensors.numpy.save_file({**arrays, "a/kernel_scale": np.ones(1, "float32")}, path)
    with pytest.raises(CheckpointError, match="`a/kernel` is F8_E4M3, quantised with a scale"):
        warm_start(model, path, strict=False)


def test_a_complex_weight_survives_export_and_warm_start(tmp_path):
    first, second = tf.Module(), tf.Module()
    first.w, second.w = (tf.Variable([z], dtype=tf.complex64) for z in (1 + 2j, 0j))
    warm_start(second, WRITERS["safetensors"](first, tmp_path))
    assert second.w.numpy() == [1 + 2j]


def test_a_dataset_of_a_type_that_tensorflow_lacks_can_be_skipped(tmp_path):
    first, second = stack(keras_3, "a"), stack(keras_3, "a")
    with h5py.File(path := WRITERS["weights.h5"](first, tmp_path), "a") as file:
        file["notes"] = np.zeros(2, [("x", "f4"), ("y", "i4")])
    assert warm_start(second, path, skip=["notes"]).skipped == ["notes"] and same(first, second)


# PyTorch.


@pytest.mark.parametrize("multiplier", [1, 3])
def test_pytorchs_depthwise_kernels_give_pytorchs_outputs(tmp_path, multiplier):
    layer = keras_3.layers.DepthwiseConv2D((2, 3), depth_multiplier=multiplier, use_bias=False)
    model = keras_3.Sequential([keras_3.Input((2, 3, 4)), layer])
    random = np.random.default_rng(0)
    weight = random.normal(size=(4 * multiplier, 1, 2, 3)).astype("float32")
    safetensors.numpy.save_file({"dw.weight": weight}, tmp_path / "model.safetensors")
    rename = {"dw.weight": "depthwise_conv2d/kernel"}
    warm_start(model, tmp_path, rename=rename, transpose=["kernel"])
    x = random.normal(size=(1, 2, 3, 4)).astype("float32")
    # With `groups=4`, output channel `c` sees input channel `c // multiplier`.
    expected = [np.sum(x[0, ..., c // multiplier] * w[0]) for c, w in enumerate(weight)]
    np.testing.assert_allclose(model(x)[0, 0, 0], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("metadata", [{"format": "pt"}, None])
def test_a_square_kernel_from_pytorch_must_be_named_in_transpose(tmp_path, metadata):
    model, rename = stack(keras_3, "a", "b"), {r"\.weight$": "/kernel"}
    kernel = np.arange(16, dtype="float32").reshape(4, 4)
    arrays = {"a.weight": kernel, "b.weight": kernel}
    safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors", metadata)
    for transpose, open_ones in [((), "a/kernel, b/kernel"), (["^a"], "b/kernel")]:
        with pytest.raises(CheckpointError, match=f"and {open_ones} would fit.*`transpose`"):
            warm_start(model, tmp_path, rename=rename, skip=["bias"], transpose=transpose)
    transpose = {"^b": False, "kernel": True}
    warm_start(model, tmp_path, rename=rename, skip=["bias"], transpose=transpose)
    assert all(map(np.array_equal, model.get_weights()[::2], [kernel.T, kernel]))
