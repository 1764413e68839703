"""The interpreter against an H100: live where there is one, and otherwise from its recorded results."""

import json
from functools import cache
from pathlib import Path

import pytest

import ptx
from tests.ptx.interpreter.probes import PROBES

RECORDING = Path(__file__).with_name("h100.json")
each_probe = pytest.mark.parametrize("name", PROBES)


@cache
def interpreted(name, seed=0):
    probe = PROBES[name]()
    return probe.digests(probe.run(ptx.interpret, seed=seed))


@each_probe
def test_results_do_not_depend_on_the_order_of_warps(name):
    assert interpreted(name, 1) == interpreted(name)


@each_probe
def test_results_are_those_recorded_on_an_h100(name):
    assert interpreted(name) == json.loads(RECORDING.read_text())["probes"][name]


@pytest.mark.gpu
@each_probe
def test_results_are_the_gpus(name):
    from ptx.runtime.cuda import run

    probe = PROBES[name]()
    assert interpreted(name) == probe.digests(probe.run(run))
