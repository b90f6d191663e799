import types

import pytest
import tensorflow as tf

from orbitlite._variables.paths import named_variables
from orbitlite._variables.patterns import Named
from orbitlite.dtensor import lazy_init_scope
from orbitlite.dtensor._rules import MeshRules

SIZES = {"batch": 2, "model": 4}


def axes_of(path, shape, rules=None, *, fsdp=False, is_weight=True):
    variable = Named(types.SimpleNamespace(shape=shape, trainable=is_weight), live_paths=[path])
    return MeshRules(SIZES, rules, "batch", fsdp).assign([variable])[0].axes


def live_paths_of(model):
    return sorted(named.live_paths[0] for named in named_variables([("model", model)]))


def test_the_first_rule_found_in_the_path_wins_and_the_rest_is_replicated():
    rules = {"up/k": [None, "model"], "kernel$": ("model", None)}
    assert axes_of("block/up/kernel", (4, 8), rules) == (None, "model")
    assert axes_of("block/down/kernel", (4, 8), rules) == ("model", None)
    assert axes_of("block/up/bias", (8,), rules) == (None,)


def test_fsdp_splits_the_last_dimension_that_divides():
    assert axes_of("w", (8, 6, 7), fsdp=True) == (None, "batch", None)
    assert axes_of("w", (3, 5), fsdp=True) == (None, None)
    assert axes_of("w", (), fsdp=True) == ()
    assert axes_of("w", (4,), {"w": (None,)}, fsdp=True) == (None,)
    assert axes_of("moving_mean", (4,), fsdp=True, is_weight=False) == (None,)


@pytest.mark.parametrize(
    ("axes", "fault"),
    [
        (("model",), "each of its 2 dimensions"),
        ((None, "modle"), "no axis 'modle', only batch, model"),
        (("model", None), "6 does not divide by 4"),
        (("batch", "batch"), "only one dimension"),
    ],
)
def test_a_rule_that_does_not_fit_is_named_with_its_variable(axes, fault):
    with pytest.raises(ValueError, match=rf"rule 'up/k'.*'up/kernel' of shape \(6, 8\).*{fault}"):
        axes_of("up/kernel", (6, 8), {"up/k": axes})


@pytest.mark.parametrize(
    ("rules", "batch_axis", "fsdp", "message"),
    [
        ({"(": (None,)}, "batch", False, "no regular expression"),
        ({"bias": "model"}, "batch", False, "for each dimension"),
        (["bias"], "batch", False, "Use a dict"),
        (None, "data", False, r"`batch_axis` is 'data'.*\(batch, model\)"),
        (None, None, True, "`batch_axis` is None"),
    ],
)
def test_malformed_rules_and_batch_axes_are_refused(rules, batch_axis, fsdp, message):
    with pytest.raises(ValueError, match=message):
        MeshRules(SIZES, rules, batch_axis, fsdp)


def test_paths_are_the_same_on_both_flavours(keras):
    class Shift(keras.layers.Layer):
        def build(self, shape):
            self.offset = self.add_weight(shape=shape[-1:], initializer="zeros")

        def call(self, x):
            return x + self.offset

    with lazy_init_scope():
        tokens = keras.Input((3,), dtype="int32")
        x = Shift(name="shift")(keras.layers.Embedding(5, 4, name="tokens")(tokens))
        x = keras.layers.MultiHeadAttention(2, 2, use_bias=False, name="attention")(x, x)
        block = keras.Sequential([keras.layers.Dense(2, name="up")], name="block")
        model = keras.Model(tokens, block(x))
    paths = [
        *(f"attention/{name}/kernel" for name in ("attention_output", "key", "query", "value")),
        *("block/up/bias", "block/up/kernel", "shift/offset", "tokens/embeddings"),
    ]
    assert live_paths_of(model) == paths

    module = tf.Module()
    module.parts, module.scale = [model], tf.Variable(1.0)
    assert live_paths_of(module) == [
        *(f"parts/0/{p}" for p in paths),
        "scale",
    ]
