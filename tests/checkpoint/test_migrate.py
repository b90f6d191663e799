"""What earlier releases stored is upgraded on load, and stays as those releases read it."""

import copy
import dataclasses
import pathlib
import shutil
from unittest import mock

import hypothesis
import hypothesis.strategies as st
import keras as keras_3
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite import CheckpointError, CheckpointManager
from orbitlite.checkpoint import _format, _migrate
from orbitlite.checkpoint._manifest import Manifest
from tests.checkpoint import small_runs
from tests.checkpoint.small_runs import shuffled, source, trainer_of
from tests.checkpoint.test_format_2 import manifest_at, restore, saved
from tests.checkpoint.test_hyperparameters import rate_of, restored
from tests.checkpoint.test_manager import FIXTURE, Run, values
from tests.checkpoint.test_matching import recommender


def as_before_the_records(folder):
    for path in folder.glob("*/manifest.json"):
        manifest = _format.read_manifest(str(path.parent))
        variables = {p: dataclasses.replace(v, made_by=None) for p, v in manifest.variables.items()}
        older = dataclasses.replace(manifest, variables=variables, optimizers={}, settings=None)
        path.write_text(_format.manifest_text(older))


def test_a_checkpoint_without_a_history_keeps_its_rate_unless_its_config_shows_a_change(
    tmp_path, caplog
):
    def rate_after(given, config):
        shutil.rmtree(tmp_path)
        restored(tmp_path, keras_3, keras_3.optimizers.SGD(0.1), config={"task": {"rate": 0.1}})
        as_before_the_records(tmp_path)
        return rate_of(restored(tmp_path, keras_3, keras_3.optimizers.SGD(given), config=config))

    assert rate_after(0.1, None) == 0.1
    assert rate_after(0.001, {"task": {"rate": 0.001}}) == 0.001
    assert "too old" not in caplog.text
    assert rate_after(0.001, None) == 0.1
    assert "`optimizer/learning_rate` is 0.001 here, but goes on at 0.1" in caplog.text


@pytest.mark.parametrize("name", ["Adamax", "Adadelta", "Ftrl"])
@pytest.mark.costly
def test_format_1_refuses_the_slots_of_another_optimizer(keras, name):
    fixture = pathlib.Path(__file__).with_name(f"format_1_{keras.__name__}")
    with mock.patch.object(keras.optimizers, "Adam", getattr(keras.optimizers, name)):
        trainer = small_runs.trainer_of(keras, small_runs.source(), ema_decay=0.9)
    with pytest.raises(CheckpointError, match=f"is {name} here, but one with the slot"):
        CheckpointManager(fixture, trainer, read_only=True).restore_or_initialize()


def test_slots_without_a_recorded_optimizer_are_refused_by_their_names(tmp_path):
    restored(tmp_path, keras_3, keras_3.optimizers.SGD(momentum=0.9))
    as_before_the_records(tmp_path)
    with pytest.raises(CheckpointError, match="is Lion here, but one with the slot"):
        restored(tmp_path, keras_3, keras_3.optimizers.Lion())


def test_format_1_restores_variables_an_iterator_and_host_state(tmp_path):
    run = Run(shutil.copytree(FIXTURE, tmp_path / "run"))
    run.manager.restore_or_initialize()
    assert (run.step, run.weight[63], next(run.data)) == (7, 7.0, 2)
    assert run.notes.state["best"].tolist() == [0.5, 1.5]
    assert run.notes.state["misses"] == 2


def test_format_1_restores_a_trainer_with_its_input_and_actions(keras, tmp_path):
    """It was saved at step 3 of this same run."""
    fixture = pathlib.Path(__file__).with_name(f"format_1_{keras.__name__}")
    trainer = trainer_of(keras, source(), ema_decay=0.9)
    trainer.train(3)
    expected = {key: v.numpy() for key, v in trainer.checkpointed_variables().items()}
    cursor = trainer.checkpointed_input().get_state()["cursor"]
    trainer.train(2)
    stopper = orbitlite.actions.EarlyStopping("loss")
    orbitlite.Controller(
        global_step=trainer.global_step,
        trainer=trainer,
        steps_per_loop=1,
        train_actions=[stopper],
        checkpoint_manager=CheckpointManager(shutil.copytree(fixture, tmp_path / "a"), trainer),
    )
    for key, variable in trainer.checkpointed_variables().items():
        if not (keras.__name__ == "keras" and variable.shape == (2,)):  # Dropout's unused seed.
            assert variable.numpy() == pytest.approx(expected[key], rel=1e-3, abs=1e-6), key
    assert trainer.checkpointed_input().get_state()["cursor"] == cursor == 36
    assert stopper.best_value > 0


def test_format_1_refuses_renamed_tables_of_equal_shapes(tmp_path):
    path = saved(tmp_path, model=(first := recommender(tf_keras, user=5, item=5)))
    manifest = _format.read_manifest(path)
    variables = {
        stored.key: dataclasses.replace(stored, name=stored.name.removeprefix("model/"))
        for stored in manifest.variables.values()
    }
    older = dataclasses.replace(manifest, format=1, variables=variables)
    pathlib.Path(path, "manifest.json").write_text(_format.manifest_text(older))
    with pytest.raises(CheckpointError, match="item_table/embeddings` has the place of `user/"):
        restore(tmp_path, model=recommender(tf_keras, item_table=5, user_table=5))
    restore(tmp_path, model=(second := recommender(tf_keras, user=5, item=5)))
    assert values(second) == values(first)


def test_a_checkpoint_of_format_1_takes_metrics_and_stays_as_its_release_reads_it(tmp_path):
    run = Run(
        shutil.copytree(FIXTURE, tmp_path / "run"),
        keep_best=1,
        best_metric="score",
        higher_is_better=True,
    )
    run.manager.record_metrics(7, {"score": 0.5})
    run.manager.close()
    before, after = manifest_at(FIXTURE / "ckpt-7"), manifest_at(tmp_path / "run" / "ckpt-7")
    assert after == {**before, "metrics": {"score": 0.5}, "infinite": [], "crc32": after["crc32"]}


@hypothesis.given(st.dictionaries(st.sampled_from("abc"), st.lists(st.integers(0, 3), max_size=2)))
def test_a_format_1_manifest_is_rewritten_as_it_was_read(shapes):
    stored = manifest_at(FIXTURE / "ckpt-7")
    stored["variables"] = {
        f"{name}/0": {"name": name, "dtype": "float32", "shape": shape}
        for name, shape in shapes.items()
    }
    del stored["crc32"]
    manifest = Manifest.from_json(_migrate.upgrade_json(stored))
    assert _migrate.downgrade_json(manifest.to_json()) == {"infinite": [], **stored}


def test_format_1_positions_become_paths_and_never_take_another_variables_path():
    old = _format.read_manifest(str(FIXTURE.with_name("format_1_keras") / "ckpt-3"))
    first, second, *_ = old.variables
    old = dataclasses.replace(old, infinite=[first], trained_by={"optimizer": [first]})
    live = {second: dataclasses.replace(old.variables[first], pieces=())}
    new = _migrate.upgrade_variables(old, live)
    assert new.variables[second].pieces == old.variables[first].pieces
    assert len(new.variables) == len(old.variables)
    assert (new.infinite, new.trained_by) == ([second], {"optimizer": [second]})


def test_a_mask_that_was_infinite_in_format_1_may_be_saved_again(tmp_path):
    model = tf.Module()
    model.mask = tf.Variable([0.0, -float("inf")], trainable=False)
    manifest = _format.read_manifest(path := saved(tmp_path, model=model))
    variables = {stored.key: stored for stored in manifest.variables.values()}
    older = dataclasses.replace(manifest, format=1, variables=variables, infinite=[*variables])
    pathlib.Path(path, "manifest.json").write_text(_format.manifest_text(older))
    assert _format.read_manifest(saved(tmp_path, model=model)).infinite == ["model/mask"]


@pytest.mark.parametrize("data", [source, shuffled])
def test_an_input_position_is_upgraded_only_where_it_lacks_keys(data):
    feed = trainer_of(keras_3, data()).checkpointed_input()
    feed.prepare_to_save()
    current = feed.get_state()
    assert _migrate.upgrade_state(feed, current, {}) == current
    old = copy.deepcopy(current)
    for key in ("seeds", "pipeline") if data is shuffled else ("seed",):
        old.get("bookmark", old).pop(key, None)
    upgraded = _migrate.upgrade_state(feed, old, {})
    assert old != current
    assert upgraded.get("bookmark", upgraded).keys() == current.get("bookmark", current).keys()
