"""The bundled experiments learn, on data that they are not tested on."""

import pathlib

import numpy as np
import pytest

from orbitlite import cli
from orbitlite.experiments import _digits, _text_lm, _transformer

CONFIGS = pathlib.Path(__file__).parents[2] / "configs"


def test_no_held_out_digit_is_trained_on():
    (train, _), (held_out, labels) = _digits.load_digits()
    assert (len(train), len(held_out), len(set(labels))) == (1437, 360, 10)
    assert set(map(bytes, train)).isdisjoint(map(bytes, held_out))


def test_the_cnn_learns_with_averaged_weights(tmp_path):
    results = cli.run_experiment(
        "digits",
        "train_and_post_eval",
        tmp_path,
        config_files=[CONFIGS / "digits_cnn.yaml"],
        params_override="trainer: {train_steps: 300, ema_decay: 0.9, plan: graph}",
    )
    assert results["accuracy"] >= 0.95


def test_text_lm_beats_the_order_0_entropy(tmp_path):
    override = {
        "trainer": {"train_steps": 150, "plan": "graph"},
        "task": {"num_layers": 1, "width": 32, "sequence_length": 32, "learning_rate": 0.01},
    }
    results = cli.run_experiment("text_lm", "train_and_eval", tmp_path, params_override=override)
    assert results["bits_per_byte"] < _text_lm.order_0_entropy(_text_lm.read_text(None)) - 0.5
    assert results["bits_per_byte"] == pytest.approx(results["loss"] / np.log(2), rel=1e-4)


def test_the_transformer_cannot_see_ahead():
    model = _transformer.byte_transformer(length=4, width=8, num_layers=2, num_heads=2)
    first, second = model(np.array([[1, 2, 3, 4], [1, 2, 9, 4]])).numpy()
    np.testing.assert_allclose(first[:2], second[:2], atol=1e-6)
    assert not np.allclose(first[3], second[3])


def test_each_target_is_the_next_byte_of_the_file(tmp_path):
    (tmp_path / "text").write_bytes(b"ab\xffdefghi")
    inputs, targets = _text_lm.windows(_text_lm.read_text(str(tmp_path / "text")), 3)
    assert inputs.tolist() == [list(b"ab\xff"), list(b"def")]
    assert targets.tolist() == [list(b"b\xffd"), list(b"efg")]


def test_order_0_entropy_matches_known_values():
    assert _text_lm.order_0_entropy(np.frombuffer(b"aabc", np.uint8)) == pytest.approx(1.5)


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("digits", "task.model=rnn", "`task.model` is 'rnn'. Use mlp or cnn"),
        ("digits", "task.learning_rate=.nan", "`task.learning_rate` is nan"),
        ("text_lm", "task.input_path=absent.txt", "`task.input_path` is 'absent.txt'"),
        ("text_lm", "task.num_heads=5", "a multiple of `num_heads`"),
        ("text_lm", "task.sequence_length=1e6", "a lower `sequence_length`"),
    ],
)
def test_a_wrong_task_is_refused(tmp_path, name, override, message):
    with pytest.raises(ValueError, match=message):
        cli.run_experiment(name, "train", tmp_path, params_override=override)
