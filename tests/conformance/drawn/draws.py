"""Draws a program and a split from a seed, and judges whether the split gave one device's numbers.

The oracle is the same program on one device, on the `graph` plan, with accumulated batches as one
batch. Where Keras can say what is right, the oracle is in turn held to a loop written by hand.
"""

import collections
import concurrent.futures
import contextlib
import random
from typing import NamedTuple

import numpy as np

from benchmarks import forked
from tests.conformance.drawn import programs, training
from tests.conformance.drawn.programs import Program
from tests.conformance.drawn.training import Outcome, Split

# A bias before BatchNorm has no gradient but rounding, which an optimizer scales up.
_ROUNDING = {"rtol": 2e-4, "atol": 6e-5}
_DRAWS_PER_PROCESS = 15  # A process keeps every graph that it has traced.
# Shares of the plain step's memory. Recomputation halves it, which is enough only for the second.
_TIGHT, _ROOMY = 0.4, 0.7


class Verdict(NamedTuple):
    seed: int
    kind: str  # "equal", "stopped" or "failed".
    fault: str | None
    has_microbatches: bool
    was_checked_by_hand: bool


def _some_of(rng, chances):
    return tuple(name for name, chance in chances.items() if rng.random() < chance)


def _draw_split(rng):
    placement = rng.choices(list(training.REPLICAS), [5, 4, 3, 2, 2])[0]
    plans = ["graph", "graph", "graph", "eager", "xla_step", "xla_step"]
    plans = {"a mesh": ["graph"], "one device": [*plans, "xla_loop"]}.get(placement, plans)
    plan = rng.choice(plans)
    memory = None if plan == "eager" else rng.choice([None, None, None, _TIGHT, _ROOMY])
    split = Split(placement, plan, rng.choice([1, 1, 1, 2, 3]), memory)
    return _draw_split(rng) if split == Split() else split


def _draw_layers(rng, split):
    # Most programs must get through, or a stop would hide what their other parts do.
    chances = dict.fromkeys(programs.LAYERS, 0.16) | dict.fromkeys(programs.COUPLED_LAYERS, 0.05)
    chances |= {"dropout": 0.35, "gathered_centre": 0.08, "synced_norm": 0.1}
    # BatchNorm keeps Keras's meaning, which is the statistics of one replica's one batch.
    if split.accumulation > 1:
        chances |= {"batch_norm": 0, "synced_norm": 0}
    if training.REPLICAS[split.placement] > 1:
        chances["batch_norm"] = 0
    if split.placement == "a mesh":
        chances["dropout"] = 0  # It draws other masks there.
    layers = _some_of(rng, chances)
    return tuple(rng.sample(layers, len(layers)))


def draw(seed):
    """Returns the program and the split of a seed."""
    rng = random.Random(seed)
    split, flavour = _draw_split(rng), rng.choice(["keras", "tf_keras"])
    door = rng.choice(["trainer", "trainer", "compute_loss", "fit", "fit"])
    objects = programs.LOSS_OBJECTS * 2 * (door != "compute_loss")
    loss = rng.choice([*objects, *programs.LOSS_FUNCTIONS])
    reductions = [None, "sum", *["mean_with_sample_weight"] * (flavour == "keras")]
    traits = programs.TRAITS | {"weights": 0 if loss in programs.SCALAR_LOSSES else 0.4}
    layers, traits = _draw_layers(rng, split), _some_of(rng, traits)
    metrics = programs.TOKEN_METRICS if loss in programs.PER_TOKEN_LOSSES else programs.METRICS
    metrics = dict.fromkeys(metrics, 0.25)
    if door == "fit" and "weights" in traits and "batch_f1" in metrics:
        metrics["batch_f1"] = 0  # Keras cannot weight a scalar.
    return Program(
        seed=seed,
        flavour=flavour,
        door=door,
        layers=layers,
        traits=traits,
        loss=loss,
        reduction=rng.choice(reductions) if loss in objects else None,
        metrics=_some_of(rng, metrics),
        optimizer=rng.choice(["SGD", *programs.OPTIMIZERS]),
        last_rows=rng.choice([1, 2, 5, 13, 18]),
    ), split


def describe(seed):
    program, split = draw(seed)
    parts = [
        f"{program.flavour} by {program.door}",
        " ".join([*program.layers, *program.traits]),
        " ".join(filter(None, [program.loss, "loss", program.reduction])),
        " ".join(program.metrics),
        f"{program.optimizer}, last rows {program.last_rows}",
        f"{split.placement}, {split.plan}",
        f"accumulation {split.accumulation}" * (split.accumulation > 1),
        f"memory {split.memory}" * bool(split.memory),
    ]
    return f"Seed {seed}: {'; '.join(filter(None, parts))}"


def causes_to_stop(program, split):
    """Returns the names of which a stop must give one. No loss or metric is a cause."""
    couples, gathers = program.uses(*programs.COUPLED_LAYERS), program.uses("gathered_centre")
    has_statistics = program.uses("batch_norm", "synced_norm")
    # `all_gather` joins the replicas' shards, but not batches that come one after another.
    is_on_replicas = training.REPLICAS[split.placement] > 1
    causes = []
    if (couples and is_on_replicas) or ((couples or gathers) and split.accumulation > 1):
        causes.append("loss_scope")
    if (couples or gathers or has_statistics) and split.memory == _TIGHT:
        causes.append("memory_limit")
    return causes


def _differences(numbers, wanted):
    for name, value in wanted.items():
        if (found := numbers.get(name)) is None or np.shape(found) != np.shape(value):
            yield f"{name} is missing or has another shape"
        elif not np.allclose(found, value, **_ROUNDING):
            worst = np.argmax(np.abs(found - value))
            yield f"{name} {found.flat[worst]:.6g} for {value.flat[worst]:.6g}"


def fault_of(program, split, outcome, oracle):
    """Returns what is wrong with one worker's outcome, or None."""
    if oracle.error or oracle.stop:
        return f"One device raised: {oracle.error or oracle.stop}"
    if differences := ", ".join(_differences(oracle.numbers, oracle.by_hand)):
        return f"One device differs from the loop by hand: {differences}"
    if outcome.error:
        return f"It raised: {outcome.error}"
    if outcome.stop:
        is_named = any(cause in outcome.stop for cause in causes_to_stop(program, split))
        return None if is_named else f"It stopped without cause: {outcome.stop}"
    if differences := ", ".join(_differences(outcome.numbers, oracle.numbers)):
        return f"It differs from one device: {differences}"
    return None


def _outcomes(cases):
    """Returns each case's outcome on each worker. An error gets the later cases new processes."""
    found, count = [], 2 if cases[0][1].placement == "2 workers" else 1
    while len(found) < len(cases):
        with forked.job(training.serve, cases[len(found) :], num_workers=count) as workers:
            while len(found) < len(cases):
                found.append([Outcome(error="Its process died or hung.")])
                with contextlib.suppress(EOFError, TimeoutError):
                    found[-1] = [worker.receive() for worker in workers]
                if any(outcome.error for outcome in found[-1]):
                    break
    return found


def _judge(cases):
    oracles, verdicts = _outcomes([(program, Split()) for program, _ in cases]), []
    for (program, split), outcomes, [oracle] in zip(cases, _outcomes(cases), oracles, strict=True):
        faults = [fault_of(program, split, outcome, oracle) for outcome in outcomes]
        if len({outcome.stop for outcome in outcomes}) > 1:
            faults.append("The workers did not stop alike.")
        fault, first = next(filter(None, faults), None), outcomes[0]
        kind = "failed" if fault else "stopped" if first.stop else "equal"
        verdicts.append(
            Verdict(program.seed, kind, fault, first.has_microbatches, bool(oracle.by_hand))
        )
    return verdicts


def verdicts_of(seeds, at_once=1):
    """Yields each seed's `Verdict`. A process can hold only one placement, so draws are grouped."""
    forked.PRELOAD += ["orbitlite.fitting", training.__name__]
    by_placement = collections.defaultdict(list)
    for program, split in map(draw, seeds):
        by_placement[split.placement].append((program, split))
    groups = [
        cases[start : start + _DRAWS_PER_PROCESS]
        for cases in by_placement.values()
        for start in range(0, len(cases), _DRAWS_PER_PROCESS)
    ]
    with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
        for done in concurrent.futures.as_completed(pool.submit(_judge, each) for each in groups):
            yield from done.result()
