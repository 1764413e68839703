"""Times cases, numoe beside its peers. Whatever fails is noted in its row, and the run goes on."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import torch

from numoe.bench import graphs, peers
from numoe.bench.cases import BenchCase, floor_us
from numoe.bench.inputs import Inputs, make_inputs, make_weights, numoe_call, route_and_quantize
from numoe.bench.results import PeerTiming, Row, error_limit


def load_peers(names: Sequence[str], vllm_path: Path | None) -> tuple[dict[str, peers.Peer], dict[str, str]]:
    """The peers that load, and why each of the others does not."""
    loaded, absent = {}, {}
    for name in names:
        try:
            loaded[name] = peers.load(name, vllm_path)
        except Exception as error:
            absent[name] = one_line(error)
    return loaded, absent


def measure(
    cases: Sequence[BenchCase],
    loaded: dict[str, peers.Peer],
    *,
    tactic: str | None = None,
    crashes: dict[tuple[BenchCase, str], str] | None = None,
    finished: Callable[[Row], None] = lambda _: None,
) -> list[Row]:
    """`crashes` says which peers to keep away from which cases, and why. `finished` gets each row once it is timed."""
    weights_for = cache(make_weights)
    rows = [Row(case) for case in cases]

    def inputs_of(row: Row) -> Inputs:
        return make_inputs(row.case, weights_for(row.case.shape, row.case.format))

    for row in rows:
        try:
            inputs = inputs_of(row)
            row.floor_us = floor_us(row.case, inputs.host_ids)
            ours = _time_numoe(row, inputs, tactic)
            for name, peer in loaded.items():
                crash = (crashes or {}).get((row.case, name))
                row.peers[name] = [PeerTiming("not run", failure=crash)] if crash else _try_peer(peer, inputs, ours)
        except Exception as error:
            row.failure = row.failure or one_line(error)
        finished(row)
    for row in rows:  # Last, because the profiler can slow what runs after it.
        if row.failure is None:
            try:
                row.stages = graphs.stage_times(graphs.capture(numoe_call(inputs_of(row), tactic=tactic)))
            except Exception as error:
                row.profile_failure = one_line(error)
    return rows


def peer_call(pipeline: peers.Pipeline, inputs: Inputs) -> Callable[[], torch.Tensor]:
    """The peer's counterpart of `numoe_call`."""
    if inputs.tokens is None or inputs.router is None:
        return partial(pipeline, inputs.batch)
    front = partial(route_and_quantize, inputs.tokens, inputs.router, inputs.case.shape.top_k, pipeline.format)
    return lambda: pipeline(front())


def relative_error(values: torch.Tensor, reference: torch.Tensor) -> float:
    return float((values.float() - reference.float()).norm() / reference.float().norm())


def one_line(error: BaseException) -> str:
    """A long message keeps both ends: compilers name the cause last."""
    line = " ".join(f"{type(error).__name__}: {error}".split())
    return line if len(line) <= 500 else f"{line[:250]} ... {line[-250:]}"


def _time_numoe(row: Row, inputs: Inputs, tactic: str | None) -> torch.Tensor | None:
    """Fills in numoe's figures, and returns the output of the timed graph."""
    try:
        call = numoe_call(inputs, tactic=tactic)
        captured = graphs.capture(call)
        time_us = graphs.rested_time_us(captured)
        if not (captured.result.isfinite().all() and captured.result.any()):
            raise ValueError("the output is all zeros, or not finite")
        row.time_us, row.scratch_bytes, row.host_us = time_us, graphs.scratch_bytes(call), graphs.host_time_us(call)
        return captured.result.clone()
    except Exception as error:
        row.failure = one_line(error)
        return None


def _try_peer(peer: peers.Peer, inputs: Inputs, ours: torch.Tensor | None) -> list[PeerTiming]:
    if inputs.case.shape.activation != "silu":  # The stages around the peers' GEMMs have no other, and no biases.
        return []
    try:
        settings = peer.settings(inputs)
    except Exception as error:
        return [PeerTiming("no setting", failure=one_line(error))]
    return [_try_setting(setting, build, inputs, ours) for setting, build in settings.items()]


def _try_setting(
    setting: str, build: Callable[[], peers.Pipeline], inputs: Inputs, ours: torch.Tensor | None
) -> PeerTiming:
    timing, limit = PeerTiming(setting), error_limit(inputs.case)
    try:
        pipeline = build()
        captured = graphs.capture(peer_call(pipeline, inputs))
        timing.time_us = graphs.rested_time_us(captured)
        timing.gemms_us = graphs.rested_time_us(graphs.capture(pipeline.gemms))
        if not captured.result.isfinite().all():
            timing.failure = "its output is not finite"
        elif ours is not None:
            timing.error = relative_error(captured.result, ours)
            if timing.error > limit:
                timing.failure = f"its output is {timing.error:.1%} from numoe's; the limit is {limit:.0%}"
    except Exception as error:
        timing.failure = one_line(error)
    return timing
