"""Runs the tests of this folder in one child process, and reports each of them here.

DTensor cannot share a process with a MirroredStrategy, which other tests make.
"""

import contextlib
import io
import multiprocessing
import os
import pathlib

import pytest
from _pytest.runner import runtestprotocol

from benchmarks import forked

HERE = pathlib.Path(__file__).parent
_IS_CHILD = "ORBITLITE_TEST_MESH_CHILD"
_CHILD = pytest.StashKey()


def _key(item):
    return item.path.name, item.name


class _Server:
    """The child's pytest plugin, which runs each test that it is asked for."""

    def __init__(self, requests, send):
        self._requests, self._send = requests, send

    def pytest_runtestloop(self, session):
        items = {_key(item): item for item in session.items}
        while True:
            reports = runtestprotocol(items[self._requests.recv()], log=False)
            report = next((report for report in reports if not report.passed), reports[-1])
            output = "".join(f"--- {title}\n{text}\n" for title, text in report.sections)
            self._send((report.outcome, report.longreprtext, output))


def _serve(send, requests):
    os.environ |= {_IS_CHILD: "1", "ORBITLITE_TEST_ALL": "1"}  # The parent has chosen the cases.
    with contextlib.redirect_stdout(io.StringIO()) as log:
        pytest.main(["-p", "no:cacheprovider", str(HERE)], plugins=[_Server(requests, send)])
    send(("failed", "The child's pytest has ended.", log.getvalue()))


def _stop_child(session):
    if child := session.stash.get(_CHILD, None):
        del session.stash[_CHILD]
        child[0].close()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if os.environ.get(_IS_CHILD):
        return None
    session = pyfuncitem.session
    if _CHILD not in session.stash:
        theirs, ours = multiprocessing.Pipe(duplex=False)
        with theirs:
            session.stash[_CHILD] = forked.Worker(_serve, (theirs,), ""), ours
        session.config.add_cleanup(lambda: _stop_child(session))
    worker, requests = session.stash[_CHILD]
    try:
        requests.send(_key(pyfuncitem))
        outcome, message, output = worker.receive(timeout=280)
    except BaseException:  # A crash or a hang fails this test alone.
        _stop_child(session)
        raise
    if pyfuncitem is [item for item in session.items if item.path.parent == HERE][-1]:
        _stop_child(session)
    print(output)
    if outcome == "skipped":
        pytest.skip(message)
    if outcome == "failed":
        pytest.fail(message, pytrace=False)
    return True
