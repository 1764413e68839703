"""A peer that would cost the whole run is found beforehand."""

import os
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from numoe.bench import rehearsal  # noqa: E402
from numoe.bench.cases import make_cases  # noqa: E402
from numoe.processes import Worker  # noqa: E402


class WithoutTorch(Worker):
    """Runs a stand-in for each peer, so that no process has to import torch."""

    def call(self, function, case, name, vllm_path, timeout):
        call = partial(super().call, timeout=timeout)
        if name == "hangs":
            return call(exec, "import time; time.sleep(600)", timeout=0.1)
        return call(os._exit, 3) if name == "crashes" else call(print, "")


def test_a_peer_that_crashes_or_hangs_is_named_and_the_next_is_still_tried(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 0))
    monkeypatch.setattr(rehearsal, "Worker", WithoutTorch)
    (case,) = make_cases(["granite"], [1])
    assert rehearsal.rehearse([case], ["works", "crashes", "hangs", "works too"], None) == {
        (case, "crashes"): "in a trial run, the process ended with status 3",
        (case, "hangs"): "in a trial run, there was no answer in 0.1 s",
    }
