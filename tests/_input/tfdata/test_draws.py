"""Draws inside the functions of a pipeline follow from a seed, and are saved with its iterator."""

import functools
import itertools
import os
import random
import shutil
import threading

import hypothesis
import hypothesis.strategies as st
import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._input import iterators
from orbitlite._input.tfdata import closures, draws

Dataset, AUTOTUNE = tf.data.Dataset, tf.data.AUTOTUNE
IMAGE = np.random.default_rng(0).random((8, 8, 3), "float32")
plain = tf.autograph.experimental.do_not_convert


def seeded(dataset, seed=3):
    return draws.seeded(dataset, lambda stage: seed)


def values(elements):
    return [[np.asarray(leaf).tolist() for leaf in tf.nest.flatten(each)] for each in elements]


def mapped(function, count=6):
    return Dataset.range(count).map(plain(lambda _: function()), AUTOTUNE)


def uniform(seed=None):
    return tf.random.uniform([], dtype=tf.float64, seed=seed)


def assert_follows_from_seed(make, can_save=True):
    """Each `make()` stands for another process, which builds the pipeline anew."""
    original, other = make(), make()
    dataset = seeded(original)
    assert dataset.element_spec == original.element_spec
    assert (draws.outside_state(dataset) is None) == can_save
    first, second = values(dataset), values(dataset)
    assert second != first != values(seeded(original, 4))
    again = seeded(other)
    stopped = iter(again)
    head = values(itertools.islice(stopped, len(first) // 2))
    if can_save:
        handle, resumed = iterators.handle_of(stopped), iter(dataset)
        state = tf.raw_ops.SerializeIterator(resource_handle=handle, external_state_policy=1)
        iterators.restore(resumed, state)
        assert head + values(resumed) == first
    assert (head + values(stopped), values(again)) == (first, second)
    return first


def sampled(sampler, **options):
    return lambda: tuple(sampler([[1, 4]], 2, 3, range_max=6, **options))


OPS = {
    "uniform": lambda: tf.random.uniform([2], 1, 3),
    "half": lambda: tf.cast(tf.random.uniform([2], dtype=tf.bfloat16), tf.float32),
    "integers": lambda: tf.random.uniform([2], 2, 9, tf.int64),
    "normal": lambda: tf.random.normal([2], 1, 2),
    "truncated_normal": lambda: tf.random.truncated_normal([2]),
    "gamma": lambda: tf.random.gamma([2], [0.5, 3, 9]),
    "poisson": lambda: tf.random.poisson([2], [0.5, 3, 30]),
    "categorical": lambda: tf.random.categorical([[0.0, 1, 2], [2, 0, 0]], 2),
    "shuffle": lambda: tf.strings.length(tf.random.shuffle(["a", "bb", "ccc"])),
    "dropout": lambda: tf.nn.dropout([1.0, 2], 0.3),
    "crop": lambda: tf.image.random_crop(IMAGE, [1, 2, 3]),
    "flip": lambda: tf.image.random_flip_left_right(IMAGE)[0, 0],
    "box": lambda: tf.image.sample_distorted_bounding_box([40, 60, 3], [[[0, 0, 0.5, 0.5]]])[:2],
    "uniform_sampler": sampled(tf.random.uniform_candidate_sampler, unique=False),
    "log_uniform_sampler": sampled(tf.random.log_uniform_candidate_sampler, unique=True),
    "unigram_sampler": sampled(
        tf.random.fixed_unigram_candidate_sampler,
        **{"unique": True, "unigrams": [9, 1, 4, 4, 25], "distortion": 0.5, "num_reserved_ids": 1},
    ),
}


def test_each_op_keeps_its_distribution():
    generator = tf.random.Generator.from_seed(1)
    ops = OPS | {
        "generator": lambda: generator.normal([2]),
        "binomial": lambda: generator.binomial([2, 3], [4.0, 10, 20], [0.5, 0.1, 0.9]),
    }

    def all_numbers():
        leaves = {name: tf.nest.flatten(op()) for name, op in ops.items()}
        flat = lambda leaf: tf.reshape(tf.cast(leaf, tf.float64), [-1])  # noqa: E731
        return {name: tf.concat([*map(flat, parts)], 0) for name, parts in leaves.items()}

    tf.random.set_seed(0)
    count = 2000
    dataset = Dataset.range(count).map(plain(lambda _: all_numbers())).batch(count)
    assert draws.outside_state(seeded(dataset)) is None
    theirs, ours = next(dataset.as_numpy_iterator()), next(seeded(dataset).as_numpy_iterator())
    for name in ops:
        for one, other in zip(theirs[name].T.round(5), ours[name].T.round(5), strict=True):
            points = np.concatenate([one, other]) + 2e-5
            shares = [np.searchsorted(np.sort(each), points) / count for each in (one, other)]
            assert np.abs(shares[0] - shares[1]).max() < 0.08, name  # Kolmogorov and Smirnov's.


@pytest.mark.thorough
def test_augmentation_in_parallel_follows_from_the_seed():
    def augment():
        image = tf.image.random_jpeg_quality(tf.image.random_hue(IMAGE, 0.2), 20, 90)
        return tf.image.random_contrast(image, 0.5, 2), *(op() for op in OPS.values())

    assert_follows_from_seed(lambda: mapped(augment).batch(2).prefetch(2))


@pytest.mark.costly
def test_random_layers_follow_from_the_seed(keras):
    def make():
        layers = keras.layers
        model = keras.Sequential([layers.RandomFlip(), layers.RandomRotation(0.2)])
        model.add(layers.GaussianNoise(0.1))
        return mapped(lambda: model(IMAGE[None], training=True))

    first = assert_follows_from_seed(make)
    assert len({repr(element) for element in first}) == len(first)


def in_loop(draw):
    def body(index, drawn):
        return index + 1, drawn.write(index, draw())

    start = 0, tf.TensorArray(tf.float64, 0, dynamic_size=True)
    return tf.reshape(tf.while_loop(lambda index, _: index < 2, body, start)[1].stack(), [-1])


def in_dataset(make):
    return lambda draw: make(Dataset.range(2), draw).batch(9).get_single_element()


NESTINGS = {
    "twice": lambda draw: tf.stack([draw(), draw()]),
    "branch": lambda draw: tf.cond(uniform() < 0.5, draw, lambda: -draw()),
    "case": lambda draw: tf.switch_case(tf.cast(uniform() * 2, tf.int32), [draw, draw]),
    "loop": in_loop,
    "function": lambda draw: tf.stack([(f := tf.function(draw, autograph=False))(), f()]),
    "map": in_dataset(lambda data, draw: data.map(plain(lambda _: draw())).repeat(2)),
    "scan": in_dataset(lambda data, draw: data.scan(0, plain(lambda n, _: (n + 1, draw())))),
}


def kinds_of_draw():
    generator = tf.random.Generator.from_non_deterministic_state()
    state, held = keras_3.random.SeedGenerator(), np.random.default_rng()

    def in_python(function, call=tf.numpy_function):
        return lambda: tf.reshape(call(lambda _: np.float64(function()), [0], tf.float64), [])

    return {
        "op": uniform,
        "generator": lambda: generator.uniform([], dtype=tf.float64),
        "keras": lambda: keras_3.random.uniform([], dtype="float64", seed=state),
        "numpy": in_python(lambda: np.random.rand()),
        "python": in_python(lambda: random.random(), tf.py_function),
        "held": in_python(lambda: held.random()),
    }


STAGES = {
    "map": lambda draw: mapped(draw, 4),
    "scan": lambda draw: Dataset.range(4).scan(0, plain(lambda n, _: (n + 1, draw()))),
    "interleave": lambda draw: Dataset.range(2).interleave(
        plain(lambda _: mapped(draw, 2)), 2, num_parallel_calls=2
    ),
    "repeat": lambda draw: mapped(draw, 2).repeat(2),
    "zip": lambda draw: Dataset.zip(mapped(draw, 2), mapped(draw, 2)),
}


@hypothesis.settings(max_examples=40 if os.environ.get("ORBITLITE_TEST_ALL") else 2)
@hypothesis.given(
    st.sampled_from([*STAGES]),
    st.lists(st.sampled_from([*NESTINGS]), max_size=3),
    st.sampled_from(["op", "generator", "keras", "numpy", "python", "held"]),
    st.booleans(),
)
@hypothesis.example("map", ["loop", "loop"], "keras", False)
def test_any_nesting_draws_each_number_once(stage, nestings, kind, has_global_seed):
    def make():
        tf.random.set_seed(0 if has_global_seed else None)
        draw = kinds_of_draw()[kind]
        for name in nestings:
            draw = functools.partial(lambda n, d: NESTINGS[n](lambda: d()), name, draw)
        return STAGES[stage](lambda: draw())

    numbers = np.abs(tf.nest.flatten(assert_follows_from_seed(make)))
    assert len(set(numbers)) == len(numbers)


@pytest.mark.costly
def test_eager_draws_in_a_python_function_follow_from_the_seed(keras):
    def make():
        first, second = (keras.layers.RandomRotation(0.4, seed=7) for _ in range(2))

        def augment(_):
            image, mask = (layer(IMAGE, training=True) for layer in (first, second))
            drawn = [op() for name, op in OPS.items() if not name.endswith(("box", "sampler"))]
            return image, mask, tf.add_n([tf.reduce_sum(tf.cast(n, tf.float32)) for n in drawn])

        return mapped(lambda: tuple(tf.py_function(augment, [0], [tf.float32] * 3)), 2)

    for image, mask, _ in assert_follows_from_seed(make):
        assert image == mask


def test_a_seed_that_a_python_function_sets_holds():
    def twice(_):
        return [(tf.random.set_seed(5), uniform())[1] for _ in range(2)]

    ((one, other),) = values(
        seeded(mapped(lambda: tf.py_function(twice, [0], [tf.float64] * 2), 1))
    )
    assert one == other


def shuffled(_):
    return Dataset.range(9).shuffle(9)


def epochs_of_a_captured_dataset():
    epoch = shuffled(0).map(plain(lambda n: tf.cast(n, tf.float64) + uniform()))
    return Dataset.range(3).flat_map(plain(lambda _: epoch))


DECIDE_ORDER = {
    "captured": epochs_of_a_captured_dataset,
    "filter": lambda: Dataset.range(40).filter(plain(lambda _: uniform() < 0.5)),
    "inner_filter": lambda: Dataset.range(2).flat_map(
        plain(lambda _: Dataset.range(20).filter(plain(lambda _: uniform() < 0.5)))
    ),
    "shuffle": lambda: Dataset.range(3).interleave(plain(shuffled), 2),
    "random": lambda: Dataset.range(3).flat_map(plain(lambda _: Dataset.random().take(2))),
    "windows": lambda: Dataset.range(20).group_by_window(
        plain(lambda n: n % 2), plain(lambda _, window: window.shuffle(5)), 5
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", DECIDE_ORDER)
def test_stages_that_pick_or_order_elements_follow_from_the_seed(name):
    assert_follows_from_seed(DECIDE_ORDER[name])


def test_a_file_list_inside_a_function_follows_from_the_seed(tmp_path):
    for name in "abcdefgh":
        (tmp_path / name).touch()
    patterns = Dataset.from_tensors(f"{tmp_path}/*")
    assert_follows_from_seed(lambda: patterns.flat_map(plain(Dataset.list_files)))


def test_a_generator_draws_from_the_seed_and_leaves_the_programs_generators_alone():
    def make():
        held = np.random.default_rng()

        def generate():
            for number in np.random.permutation(20):
                yield number, random.random(), held.random()

        return Dataset.from_generator(generate, output_signature=tf.TensorSpec([3], tf.float64))

    before = random.getstate(), np.random.get_state()[1].tolist()
    first = np.squeeze(assert_follows_from_seed(make, can_save=False))
    assert sorted(first[:, 0]) == [*range(20)] and len({*first[:, 1:].flat}) == 40
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


@pytest.mark.parametrize("global_seed", [None, 0])
def test_draws_that_were_given_one_seed_stay_alike(keras, global_seed):
    tf.random.set_seed(global_seed)
    first, second = (keras.layers.RandomRotation(0.4, seed=7) for _ in range(2))
    flip = functools.partial(tf.image.random_flip_left_right, IMAGE)
    dataset = Dataset.zip(
        mapped(lambda: (flip(seed=0), flip(seed=0), first(IMAGE, training=True), uniform(5)), 12),
        mapped(lambda: (second(IMAGE, training=True), uniform(5), uniform(6)), 12),
    )
    batch = seeded(dataset).batch(12).get_single_element()
    (image, mask, rotated, number), (also_rotated, same_number, other_number) = batch
    for one, other in (image, mask), (rotated, also_rotated), (number, same_number):
        np.testing.assert_array_equal(one, other)
        assert np.ptp(one, axis=0).any()
    assert (number != other_number).numpy().all()


def test_one_seed_for_a_coin_and_for_its_branch_does_not_tie_them():
    dataset = mapped(
        lambda: tf.cond(uniform(1) < 0.5, lambda: uniform(1), lambda: uniform() * 0), 40
    )
    assert max(seeded(dataset).as_numpy_iterator()) > 0.5


def test_the_users_function_is_not_traced_again_and_keeps_its_structure():
    scale, calls = tf.Variable(2.0), []

    def function(element):
        calls.append(None)
        noisy = tf.cast(element["words"], tf.float32) * scale + tf.random.uniform([], 0, 0.1)
        return {"words": noisy, "none": None}

    words = tf.ragged.constant([[[1], [2, 3]], [[4]]])
    dataset = Dataset.from_tensor_slices({"words": words}).map(plain(function))
    rebuilt = seeded(dataset)
    scale.assign(10.0)
    assert (len(calls), rebuilt.element_spec, len(rebuilt)) == (1, dataset.element_spec, 2)
    assert [tf.floor(e["words"]).to_list() for e in rebuilt] == [[[10], [20, 30]], [[40]]]


def test_a_cache_is_filled_alike_in_any_pass():
    dataset = seeded(mapped(uniform).cache())
    next(iter(dataset))  # An iterator that is dropped leaves the cache empty.
    assert values(dataset) == values(seeded(mapped(uniform).cache()))


def test_python_functions_that_never_draw_run_side_by_side():
    both, held = threading.Barrier(2, timeout=60), np.random.default_rng()

    def function(number):
        return number if number < 30 or held is None else np.int64(both.wait())

    dataset = Dataset.range(32).map(plain(lambda n: tf.numpy_function(function, [n], tf.int64)), 2)
    assert sorted(values(seeded(dataset))[30:]) == [[0], [1]]


def test_layers_that_only_read_are_left_alone_and_can_be_saved(keras):
    words, lookup = keras.layers.TextVectorization(), keras.layers.StringLookup(vocabulary=["a"])
    words.adapt(["a b"])
    scale = tf.Variable(2)
    dataset = Dataset.from_tensors(["a"]).map(lambda x: (words(x), lookup(x), scale * 1))
    assert seeded(dataset) is dataset and draws.outside_state(dataset) is None


def test_state_that_the_iterator_lacks_is_named():
    count, stream = tf.Variable(0), iter(range(9))
    named = {
        "AssignAddVariableOp": lambda: count.assign_add(1) + 0,
        "place of its own": lambda: tf.numpy_function(lambda _: next(stream), [0], tf.int64),
        "FractionalMaxPool": lambda: tf.nn.fractional_max_pool(IMAGE[None], [1, 1.4, 1.4, 1])[0],
        "LearnedUnigram": sampled(tf.random.learned_unigram_candidate_sampler, unique=False),
    }
    for name, function in named.items():
        assert name in draws.outside_state(seeded(mapped(function)))
    rows = Dataset.from_tensor_slices([mapped(uniform)])
    assert "a row of another" in draws.outside_state(rows)


class Reader:
    place = 0

    def advance(self):
        self.place = (self.place + 2) % 9


def test_a_python_function_that_counts_is_told_from_one_that_computes():
    count, state, reader = 0, {"place": 0}, Reader()

    def in_a_variable(row):
        nonlocal count
        count += row

    def in_a_dict(_):
        state["place"] += 1

    def computes(row):
        row[0] += np.random.rand()
        reader.last, total = row, row + 1
        return lambda: total

    assert all(map(closures.keeps_count, [in_a_variable, in_a_dict, lambda _: reader.advance()]))
    assert not closures.keeps_count(computes)
    counted = mapped(lambda: tf.numpy_function(in_a_variable, [0], tf.int64))
    assert "place of its own" in draws.outside_state(seeded(counted))


def test_a_run_resumes_without_calling_its_python_function_for_used_examples(tmp_path, unseeded):
    seen = []

    def jitter(number):
        seen.append(int(number))
        return np.float32([np.random.rand()])

    def augment(number):
        x = tf.ensure_shape(tf.numpy_function(jitter, [number], tf.float32), [1])
        return x + tf.random.normal([1]), x

    def train(folder, steps):
        model = keras_3.Sequential(
            [keras_3.Input([1]), keras_3.layers.Dense(1, None, True, "ones")]
        )
        data = Dataset.range(400).map(plain(augment), AUTOTUNE).batch(20).prefetch(1)
        options, loss = orbitlite.TrainerOptions(plan="graph"), keras_3.losses.MeanSquaredError()
        trainer = orbitlite.Trainer(model, keras_3.optimizers.SGD(0.1), loss, data, options=options)
        with orbitlite.CheckpointManager(tmp_path / folder, trainer) as manager:
            manager.restore_or_initialize()
            trainer.train(steps)
            manager.save()
        return values(model.get_weights())

    train("stopped", 10)
    shutil.copytree(tmp_path / "stopped", tmp_path / "unbroken")
    seen.clear()
    train("stopped", 3)
    assert train("stopped", 6) == train("unbroken", 9)
    assert min(seen) >= 200
