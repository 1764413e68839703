import weakref
from functools import partial
from unittest import mock

import pytest

pytest.importorskip("torch")

import torch

from numoe.bench import graphs


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_graph_keeps_the_tensors_that_it_reads(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    x = torch.ones(4, device=device)
    alive, replay = weakref.ref(x), graphs.capture(partial(torch.neg, x)).graph.replay
    del x
    replay()
    assert alive() is not None
