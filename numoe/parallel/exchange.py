"""One call's traffic: tokens to the ranks that have their experts, and each slot's output back."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


def experts_of(rank: int, ranks: int, experts: int) -> range:
    """Consecutive experts. Where they do not divide evenly, the shares differ by one."""
    if ranks > experts:
        raise ValueError(f"the group has {ranks} ranks, but the layer only {experts} experts; each rank needs one")
    return range(rank * experts // ranks, (rank + 1) * experts // ranks)


class Exchange:
    """Both ends order slots by rank, then token, then slot, so no indices need to travel back."""

    def __init__(
        self,
        arrays: Sequence[torch.Tensor],
        ids: torch.Tensor,
        shares: Sequence[range],
        group: Any,
        weights: torch.Tensor | None = None,
    ) -> None:
        """Packs the arrays [T, n] that make up the tokens, and any float32 weights [T, k]. It sends nothing yet."""
        self._has_weights = weights is not None
        arrays = arrays if weights is None else [*arrays, weights]
        self._group, self._rank = group, dist.get_rank(group)
        bounds = torch.tensor([(share.start, share.stop) for share in shares], device=ids.device)
        starts, stops = bounds.T[..., None, None]
        owned = (ids >= starts) & (ids < stops)  # [ranks, T, k]
        needed = owned.any(dim=2)
        ranks, tokens = needed.nonzero().T
        local_ids = torch.where(owned[ranks, tokens], ids[tokens] - starts[ranks, 0], -1).short()
        parts = [_as_bytes(array)[tokens] for array in arrays] + [_as_bytes(local_ids)]
        self._rows = torch.cat(parts, dim=1)
        self._widths = [part.shape[1] for part in parts]
        self._dtypes = [array.dtype for array in arrays]
        # The tokens and the slots that go to each rank.
        self.counts: list[list[int]] = torch.stack([needed.sum(dim=1), owned.sum(dim=(1, 2))]).tolist()
        _, token, slot = owned.nonzero().T
        # For each slot, its row among those that come back; -1 if its id is no expert's.
        self.positions = torch.full_like(ids, -1, dtype=torch.int32)
        self.positions[token, slot] = torch.arange(len(token), dtype=torch.int32, device=ids.device)
        self.bytes_sent = 0  # To other ranks.

    def dispatch(self, arriving: list[list[int]]) -> None:
        """Sends the tokens, given the `counts` that the ranks have for this one."""
        tokens_in, self._slots_in = arriving
        self._rows = self._swap(self._rows, self.counts[0], tokens_in)

    def arrived(self) -> tuple[list[torch.Tensor], torch.Tensor]:
        """The arrays with a row for each slot that this rank is to compute, and those slots' local ids [slots, 1]."""
        *received, ids = self._rows.split(self._widths, dim=1)
        ids = _from_bytes(ids, torch.int16)
        token, slot = (ids >= 0).nonzero().T
        slots = [_from_bytes(part[token], dtype) for part, dtype in zip(received, self._dtypes, strict=True)]
        if self._has_weights:
            slots[-1] = slots[-1].gather(1, slot[:, None])
        return slots, ids[token, slot, None].int()

    def collect(self, outputs: torch.Tensor) -> torch.Tensor:
        """Sends the outputs of the slots that came here, and returns those of this rank's own."""
        return _from_bytes(self._swap(_as_bytes(outputs), self._slots_in, self.counts[1]), outputs.dtype)

    def _swap(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """As bytes, because Gloo and NCCL know few of the formats' types."""
        arrived = rows.new_empty((sum(received), rows.shape[1]))
        dist.all_to_all_single(arrived, rows, received, sent, group=self._group)
        self.bytes_sent += (sum(sent) - sent[self._rank]) * rows.shape[1]
        return arrived


def _as_bytes(array: torch.Tensor) -> torch.Tensor:
    return _from_bytes(array, torch.uint8)


def _from_bytes(array: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The same bytes as a dense matrix of another type."""
    shape = len(array), array.shape[1] * array.itemsize // dtype.itemsize
    if not len(array):
        return array.new_empty(shape, dtype=dtype)
    aligned = array.is_contiguous() and array.stride(1) == 1 and not array.storage_offset()
    return (array if aligned else array.clone(memory_format=torch.contiguous_format)).view(-1).view(dtype).view(shape)
