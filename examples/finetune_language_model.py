"""Fine-tunes distilgpt2 on a text file, and prints its perplexity on text that was held out.

Kill it and start it again: it goes on from its last checkpoint, and ends with the same weights.
It needs keras-hub, which `make finetune` installs.

    make finetune ARGS="my_text.txt --steps=200"
"""

import argparse
import hashlib
import importlib
import math
import pathlib
import sys
from pydoc_data import topics
from typing import Any

import keras
import numpy as np

import orbitlite

PRESET = "hf://distilbert/distilgpt2"
BATCH_SIZE, LENGTH = 4, 128
MOST_HELD_OUT = 16  # Sequences. Each evaluation reads them all.
PROMPT_TOKENS, SAMPLE_TOKENS = 12, 60


class UnusableText(ValueError):
    """The text cannot be trained on."""


def read_text(path: pathlib.Path | None) -> str:
    """Returns the text of a UTF-8 file, or without one the reference that Python's `help` shows."""
    if path is None:
        # Topics repeat each other's paragraphs, and none that is held out may be trained on too.
        paragraphs = "\n\n".join(topics.topics.values()).split("\n\n")
        return "\n\n".join(dict.fromkeys(paragraphs))
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UnusableText(f"Cannot read {path}: {error.strerror}. Name a text file.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UnusableText(f"{path} is not UTF-8, from line {line}. Save it as UTF-8.") from error
    if "\0" in text:
        raise UnusableText(f"{path} holds NUL bytes, as UTF-16 does. Save it as UTF-8 text.")
    if not text.strip():
        raise UnusableText(f"{path} is empty. Name a file with some pages of text.")
    return text


def split(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cuts tokens into sequences, and returns those to train on and the last few, to hold out."""
    width = LENGTH + 1  # Each position's label is the next token.
    if len(tokens) < (least := (BATCH_SIZE + 1) * width):
        raise UnusableText(
            f"The text has {len(tokens)} tokens, and a batch and a held-out sequence need {least}. "
            "Give a longer text: a token is about three quarters of a word."
        )
    sequences = tokens[: len(tokens) // width * width].reshape(-1, width)
    held_out = min(math.ceil(len(sequences) / 10), MOST_HELD_OUT)
    return sequences[:-held_out], sequences[-held_out:]


def inputs_of(ids: np.ndarray) -> dict[str, np.ndarray]:
    """Returns sequences without padding, as keras-hub's models take them."""
    return {"token_ids": ids, "padding_mask": np.ones_like(ids)}


def fine_tune(model: Any, tokens: np.ndarray, model_dir: str, steps: int) -> tuple[float, float]:
    """Trains up to that step, and returns the held-out perplexity before and after."""
    train, held_out = ((inputs_of(rows[:, :-1]), rows[:, 1:]) for rows in split(tokens))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    evaluator = orbitlite.Evaluator(model, loss, orbitlite.data.ArraySource(held_out, BATCH_SIZE))
    # The Controller restores the newest checkpoint, so the untouched model is scored first.
    before = math.exp(evaluator.evaluate(-1)["loss"])
    print(f"Held-out perplexity before: {before:.1f}", flush=True)

    trainer = orbitlite.Trainer(
        model,
        keras.optimizers.AdamW(1e-4),
        loss,
        orbitlite.data.ArraySource(train, BATCH_SIZE, shuffle=True, repeat=True),
        # With a named plan, separate runs round alike.
        options=orbitlite.TrainerOptions(plan="graph", clip_norm=1.0),
    )
    with orbitlite.CheckpointManager(model_dir, trainer, every_steps=10, max_to_keep=1) as manager:
        orbitlite.Controller(
            global_step=trainer.global_step,
            trainer=trainer,
            steps_per_loop=5,
            checkpoint_manager=manager,
        ).train(steps)
    after = math.exp(evaluator.evaluate(-1)["loss"])
    print(f"Held-out perplexity after: {after:.1f}", flush=True)
    return before, after


def digest(model: Any) -> str:
    """Returns a fingerprint of every bit of the weights."""
    summary = hashlib.sha256()
    for weight in model.weights:
        summary.update(weight.numpy().tobytes())
    return summary.hexdigest()[:16]


def sample(model: Any, tokenizer: Any, prompt: np.ndarray) -> str:
    """Returns the prompt and what the model writes after it."""
    ids = np.pad(prompt, (0, SAMPLE_TOKENS))[None]
    is_given = np.arange(ids.shape[1])[None] < len(prompt)
    written = model.generate({"token_ids": ids, "padding_mask": is_given}, stop_token_ids=None)
    return str(tokenizer.detokenize(written["token_ids"][0]))


def main(path: pathlib.Path | None, model_dir: pathlib.Path, steps: int) -> None:
    """Loads the text and the model, trains, and prints the results."""
    text = read_text(path)
    keras.utils.set_random_seed(0)  # Separate runs then print the same digest.
    try:
        keras_hub = importlib.import_module("keras_hub")
    except ImportError as error:
        sys.exit(f"keras-hub does not import ({error}). `make finetune` installs one that does.")
    tokenizer = keras_hub.tokenizers.GPT2Tokenizer.from_preset(PRESET)
    tokens = np.asarray(tokenizer(text), np.int32)
    train, held_out = split(tokens)
    print(f"Training on {train.size:,} tokens, and holding out {held_out.size:,}.", flush=True)

    model = keras_hub.models.GPT2CausalLM.from_preset(PRESET, preprocessor=None)
    # Each text has a folder of its own, so that a run never resumes from another text's.
    folder = model_dir / hashlib.sha256(text.encode()).hexdigest()[:8]
    fine_tune(model, tokens, str(folder), steps)
    print(f"Digest of the weights: {digest(model)}", flush=True)

    model.compile(sampler=keras_hub.samplers.TopKSampler(k=10, seed=0))
    print(f"A sample, whose first {PROMPT_TOKENS} tokens are from the held-out text:\n")
    print(sample(model, tokenizer, held_out[0, :PROMPT_TOKENS]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("path", nargs="?", type=pathlib.Path, help="a UTF-8 text (default: Python's own help)")
    add("--model_dir", type=pathlib.Path, default="runs/language_model", help="for checkpoints")
    add("--steps", type=int, default=30, help="the step to train up to (default: 30)")
    given = parser.parse_args()
    if given.steps < 1:
        parser.error(f"--steps is {given.steps}. Use 1 or more.")
    try:
        main(**vars(given))
    except UnusableText as error:
        sys.exit(str(error))
