import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orbitlite._base.redaction import hide_resolved, redact, redact_config


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("postgresql+psycopg2://ada:pw@db:5432/runs", "postgresql+psycopg2://***@db:5432/runs"),
        ("https://TOKEN@host/a@b", "https://***@host/a@b"),
        ("redis://:pw@host", "redis://***@host"),
        ("mysql://ada:p@s/s#w?d@db/runs", "mysql://***@db/runs"),
        ("https://ada@corp.com:pw@host/a", "https://***@host/a"),
        ("Is 'http://a:b@h', or http://c:d@i.", "Is 'http://***@h', or http://***@i."),
        ("http://a:b@h,http://c:d@i", "http://***@h,http://***@i"),
        ("https://h/a?v=1&X-Amz-Signature=f0&w=2", "https://h/a?v=1&X-Amz-Signature=***&w=2"),
        ("('https://h?api_key=abc').", "('https://h?api_key=***')."),
        ("https://h/#access_token=abc", "https://h/#access_token=***"),
        ("jdbc:sqlserver://h;password=abc", "jdbc:sqlserver://h;password=***"),
        ("http://ada:${oc.env:PW,fallback}@h", "http://***@h"),
        ("http://${oc.env:USER}:pw@h", "http://***@h"),
    ],
)
def test_credentials_in_a_url_are_hidden(text, redacted):
    assert redact(text) == redacted == redact(redacted)


@pytest.mark.parametrize(
    "text",
    [
        "ada@corp.com: token=3",
        "gs://bucket/train@128",
        "hdfs://namenode:8020/train@128",
        "http://[::1]:5000/@ada",
        "abfss://container@account.dfs.core.windows.net/data",
        "sqlite:///runs/a@b.db",
        "https://host/a?tokenizer=bert&keys=2",
        "postgresql://ada:${oc.env:PASSWORD}@db/runs?token=${oc.env:TOKEN}",
        "https://${oc.env:USER}:${oc.env:PASSWORD}@host",
        "https://${oc.env:TOKEN}@host",
    ],
)
def test_text_without_credentials_stays_as_it_is(text):
    assert redact(text) == text


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.text(string.ascii_lowercase + string.punctuation).filter(lambda text: "//" not in text),
    st.text(" '\"(=abc"),
)
def test_no_part_of_any_password_is_left(middle, before):
    assert redact(f"{before}db://ada:X{middle}X@host/runs") == f"{before}db://***@host/runs"


@pytest.mark.parametrize("piece", ["a", "://", ":", "@", "?", "?a", "&key", "[", "${oc.env:", "."])
def test_a_megabyte_of_one_piece_does_not_make_a_pattern_backtrack(piece):
    text = "a://h?" + piece * (1_000_000 // len(piece))
    assert redact(f"{text} a://u:p@h") == f"{text} a://***@h"


def test_a_config_loses_its_trackers_arguments_and_its_credentials_at_any_depth():
    config = {
        "trainer": {"trackers": {"wandb": {"settings": {"api_key": "k"}}}, "seed": 1},
        "task": {"trackers": {"sort": {"age": 3}}, "urls": [{"s3://a:b@c": ("s3://a:b@c", None)}]},
    }
    assert redact_config(config) == {
        "trainer": {"trackers": {"wandb": None}, "seed": 1},
        "task": {"trackers": {"sort": {"age": 3}}, "urls": [{"s3://***@c": ["s3://***@c", None]}]},
    }
    assert config["trainer"]["trackers"]["wandb"] == {"settings": {"api_key": "k"}}


def test_an_old_value_is_hidden_where_the_new_config_refers_to_the_environment():
    old = {"key": "k", "keys": ["k"], "copy": {"a": "k"}, "name": "${oc.env:A}", "rate": 1}
    new = {"key": "${oc.env:K}", "keys": ["${key}"], "copy": "${task}", "name": "${oc.env:B}"}
    assert hide_resolved(old, new) == old | dict.fromkeys(["key", "keys", "copy"], "***")
