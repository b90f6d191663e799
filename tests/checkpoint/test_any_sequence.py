"""Whatever befalls a run, it ends as an unbroken one, with the change in effect, or with an error.

ORBITLITE_SEQUENCES=1000 draws that many sequences, on the graph plan. The few that are drawn by
default run eagerly, since they would not repay their traces.
"""

import collections
import contextlib
import dataclasses
import itertools
import json
import os
import pathlib
import shutil
import tempfile
from unittest import mock

import hypothesis
import pytest
import tensorflow as tf
from hypothesis import stateful
from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule

import orbitlite
from tests.checkpoint import lives
from tests.checkpoint.lives import BAD_BATCH, CHOICES, Life

SEQUENCES = int(os.environ.get("ORBITLITE_SEQUENCES", 0))
PLAN = "graph" if SEQUENCES else "eager"
CHANGES = [(name, value) for name, values in CHOICES.items() for value in values]
# The settings that cannot change, each with what its error has to say.
REFUSED = {"optimizer": "`optimizer/class` was Adam", "width": "`model/dense/kernel` is float32"}
WAYS_TO_FORK = {
    "copy": shutil.copy,
    "hard links": os.link,
    "links to files": os.symlink,
    "links to checkpoints": None,
}
STARTS = collections.Counter()  # By how they went.


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(operations):
    """Lets that many changes to the file system through, and none after them."""
    count = itertools.count()

    def mortal(function):
        def call(*args, **kwargs):
            if next(count) >= operations:
                raise Killed
            return function(*args, **kwargs)

        return call

    names = ("makedirs", "replace", "link", "unlink", "rmdir", "fsync")
    patch = mock.patch.multiple(os, **{name: mortal(getattr(os, name)) for name in names})
    with patch, contextlib.suppress(Killed):
        yield


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def checkpoint_in(path):
    """Returns the manifest with all the files that it names, or None if one is missing."""
    with contextlib.suppress(OSError, ValueError):
        text = (path / "manifest.json").read_bytes()
        return text, *((path / name).read_bytes() for name in json.loads(text)["parts"][0]["files"])
    return None


class Run(stateful.RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = pathlib.Path(tempfile.mkdtemp())
        self.folder, self.outside = self.root / "run", {}
        self.settings = lives.FIRST
        self.manager = None  # While no process is running.
        self.saved = {}  # The life in each checkpoint that was ever written, by its bytes.
        self.damaged = set()
        self.safe_step = 0  # What no kill may take back.
        BAD_BATCH.write_text("-1")

    def teardown(self):
        try:
            self.stop()
            self.train(1, saves=False)
        finally:
            self.stop()
            shutil.rmtree(self.root)

    # One process.

    def stop(self):
        manager, self.manager = self.manager, None
        if manager is not None:
            manager.__exit__(Killed)  # Frees the folder, as the end of a process does.

    def start(self):
        """Starts the program, and does what a user would about any error that is due."""
        if self.manager is not None:
            return
        newest = self.newest_sound()
        assert (newest.step if newest else 0) >= self.safe_step
        if newest is None and self.damaged & {*self.folder.glob("ckpt-*")}:
            self.assert_refused("is damaged|where there is no checkpoint")
            for path in self.folder.glob("ckpt-*"):
                path.unlink() if path.is_symlink() else shutil.rmtree(path)
            self.damaged.clear()
        for name, message in REFUSED.items() if newest else ():
            if (was := getattr(newest.settings, name)) != getattr(self.settings, name):
                self.assert_refused(message)
                self.settings = self.settings._replace(**{name: was})
        self.launch()
        fresh = Life(self.settings, self.settings.rate, self.settings.weight, 0, self.program.first)
        self.life = newest.under(self.settings) if newest else fresh
        self.trail = {self.life.step: self.life}
        STARTS["resumed" if newest else "afresh"] += 1

    def launch(self):
        self.program = lives.started(self.settings, PLAN)
        trainer = self.program.trainer
        self.manager = orbitlite.CheckpointManager(
            self.folder, trainer, every_steps=3, max_to_keep=2, background=False
        )
        self.controller = orbitlite.Controller(
            global_step=trainer.global_step,
            trainer=trainer,
            steps_per_loop=2,
            checkpoint_manager=self.manager,
            reporters=[],
        )

    def assert_refused(self, message):
        with pytest.raises(orbitlite.CheckpointError, match=message):
            self.launch()
        self.stop()
        STARTS[message] += 1

    def newest_sound(self):
        found = (self.saved.get(checkpoint_in(path)) for path in self.folder.glob("ckpt-*"))
        return max(filter(None, found), key=lambda life: life.step, default=None)

    def catch_up(self):
        """Takes the unbroken run as far as this one has come, and notes what was saved."""
        while self.life.step < self.program.trainer.global_step.numpy():
            self.life = self.life.stepped(PLAN)
            self.trail[self.life.step] = self.life
        values = zip(self.program.read(), self.life.values, strict=True)
        assert all(ours.tobytes() == unbroken.tobytes() for ours, unbroken in values)
        for path in self.folder.glob("ckpt-*"):
            if (found := checkpoint_in(path)) and found not in self.saved:
                self.saved[found] = self.trail[int(path.name.removeprefix("ckpt-"))]
                self.damaged.discard(path)
        if newest := self.newest_sound():
            assert newest.step >= self.safe_step
            self.safe_step = newest.step

    # What befalls it.

    @rule(steps=st.integers(1, 5), saves=st.booleans())
    def train(self, steps, saves):
        self.start()
        goal = self.life.step + steps
        self.controller.train(goal, checkpoint_at_completion=saves)
        self.catch_up()
        assert self.life.step == goal and (self.safe_step == goal or not saves)

    @rule(which=st.sampled_from(["rate", "weight"]), steps=st.integers(1, 3))
    def lower_as_a_callback_does(self, which, steps):
        self.train(1, saves=False)
        if (value := getattr(self.life, which)) != "schedule":
            self.life = dataclasses.replace(self.life, **{which: value / 2})
            self.program.write(self.program.read(), self.life.rate, self.life.weight)
        self.train(steps, saves=True)

    @rule(steps=st.integers(1, 5), operations=st.integers(0, 30))
    def kill(self, steps, operations):
        self.start()
        with killed_after(operations):
            self.controller.train(self.life.step + steps)
        self.catch_up()
        self.stop()

    @precondition(lambda self: self.settings.data != "source")
    @rule(batches=st.integers(0, 6), saves=st.booleans())
    def input_error(self, batches, saves):
        self.start()
        goal = self.life.step + batches // self.settings.accumulation
        BAD_BATCH.write_text(str(self.life.place + batches))
        with pytest.raises(tf.errors.InvalidArgumentError, match="bad batch"):
            self.controller.train(self.life.step + 9)
        BAD_BATCH.write_text("-1")
        if saves:
            self.controller.save_checkpoint()
        self.catch_up()
        assert self.life.step == goal and (self.safe_step == goal or not saves)
        self.stop()

    @rule(change=st.sampled_from(CHANGES), steps=st.integers(1, 3))
    def change(self, change, steps):
        self.stop()
        self.settings = self.settings._replace(**dict([change]))
        self.train(steps, saves=True)

    @rule()
    def resume(self):
        self.stop()
        self.start()
        self.catch_up()

    @precondition(lambda self: self.safe_step)
    @rule(which=st.integers(0, 99), how=st.sampled_from(["remove", "truncate", "flip"]))
    def damage(self, which, how):
        self.stop()
        sound = [p for p in self.folder.glob("ckpt-*") if self.saved.get(checkpoint_in(p))]
        checkpoint = sorted(sound)[which % len(sound)]
        names = json.loads((checkpoint / "manifest.json").read_bytes())["parts"][0]["files"]
        path = checkpoint / ["manifest.json", *names][which % (len(names) + 1)]
        data, middle = bytearray(path.read_bytes()), path.stat().st_size // 2
        data[middle:] = [] if how == "truncate" else [data[middle] ^ 0xFF, *data[middle + 1 :]]
        path.unlink()
        if how != "remove":
            path.write_bytes(data)
        self.saved[checkpoint_in(checkpoint)] = None
        self.damaged.add(checkpoint)
        self.outside = {folder: contents(folder) for folder in self.outside}  # It may be a link.
        self.safe_step = newest.step if (newest := self.newest_sound()) else 0

    @precondition(lambda self: self.safe_step)
    @rule(way=st.sampled_from([*WAYS_TO_FORK]), name=st.sampled_from(["fork", "run[1]", "a\\b *"]))
    def fork(self, way, name):
        self.stop()
        old, self.folder = self.folder, self.root / f"{name}{len(self.outside)}"
        if copy := WAYS_TO_FORK[way]:
            shutil.copytree(
                old, self.folder, copy_function=lambda a, b: copy(os.path.realpath(a), b)
            )
        else:
            self.folder.mkdir()
            for path in old.glob("ckpt-*"):
                (self.folder / path.name).symlink_to(path)
        self.damaged = {self.folder / path.name for path in self.damaged}
        self.outside[old] = contents(old)

    @invariant()
    def nothing_outside_the_run_is_touched(self):
        assert {folder: contents(folder) for folder in self.outside} == self.outside
        assert {*self.root.iterdir()} <= {self.folder, *self.outside}


@pytest.mark.timeout(300 + 3 * SEQUENCES)
def test_any_sequence_of_faults_ends_as_an_unbroken_run_or_with_a_named_error():
    settings = hypothesis.settings(max_examples=SEQUENCES or 4, stateful_step_count=10)
    stateful.run_state_machine_as_test(Run, settings=settings)
    print(STARTS)
    assert STARTS["resumed"] and (len(STARTS) == 3 + len(REFUSED) or SEQUENCES < 100)
