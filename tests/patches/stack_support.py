"""Finds the depths at which Python maps a block of frames for every call."""

import resource

import pytest

CALLS = 200


def _page_faults():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


def _faults_at(depth):
    if depth:
        return _faults_at(depth - 1)
    before = _page_faults()
    for _ in range(CALLS):
        (lambda first=0, second=0, third=0, fourth=0: None)()
    return _page_faults() - before


def thrashes(*_):
    """Stands in for an engine's loop. These depths span several blocks, and a new block faults once."""
    return any(_faults_at(depth) >= CALLS for depth in range(600))


def skip_unless_python_thrashes():
    if not thrashes():
        pytest.skip("this Python keeps a spare block")
