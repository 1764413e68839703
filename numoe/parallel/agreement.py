"""How ranks learn, before they wait for data, that one of them has failed or was called differently."""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import Any

import torch
import torch.distributed as dist

_FAILED = -1  # In place of a digest of the terms.
_COUNTS = 2  # What a rank tells each other rank with that digest.
_LONGEST_TEXT = 2048  # Bytes.


class Agreement:
    """A call runs under `sharing_errors`, and has a `confirm` before each exchange of data.

    Both send the same message, so a rank that fails meets the others where they wait.
    """

    def __init__(self, group: Any, x: Any) -> None:
        self._group, self._ranks = group, dist.get_world_size(group)
        self._device_types = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
        # The kind of device follows from the group alone, since x may be the mistake.
        kind = "cpu" if "cpu" in self._device_types else self._device_types[0]
        self._device = x.device if isinstance(x, torch.Tensor) and x.device.type == kind else torch.device(kind)
        self._awaited = True  # Whether the other ranks are on their way to a `confirm`.

    def check_device(self, x: torch.Tensor) -> None:
        if x.device.type not in self._device_types:
            raise ValueError(f"x is on {x.device}; the process group sends only from {', '.join(self._device_types)}")

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._awaited:
                self._swap(None, _FAILED)
                self._gather(f"{type(error).__name__}: {error}")
            raise

    def begin_step(self) -> None:
        """Says that another `confirm` follows."""
        self._awaited = True

    def confirm(self, terms: str = "", counts: list[list[int]] | None = None) -> list[list[int]]:
        """Raises unless all ranks got here with the same terms. Sends counts [2, ranks], and returns those received."""
        self._awaited = False
        digest = int.from_bytes(sha256(terms.encode()).digest()[:7])
        *received, digests = self._swap(counts, digest)
        if set(digests) == {digest}:
            return received
        texts = self._gather(terms)
        if _FAILED in digests:
            rank = digests.index(_FAILED)
            raise RuntimeError(f"rank {rank} of the group failed in this call, with {texts[rank]}")
        rank = next(rank for rank, other in enumerate(digests) if other != digests[0])
        raise ValueError(
            "the ranks differ, and all must call one layer with one recipe and one arch: "
            f"rank 0 has {texts[0]}, but rank {rank} has {texts[rank]}"
        )

    def _swap(self, counts: list[list[int]] | None, digest: int) -> list[list[int]]:
        fields = [*(counts or [[0] * self._ranks] * _COUNTS), [digest] * self._ranks]
        ours = torch.tensor(list(zip(*fields, strict=True)), dtype=torch.int64, device=self._device)
        theirs = torch.empty_like(ours)
        dist.all_to_all_single(theirs, ours, group=self._group)
        return theirs.T.tolist()

    def _gather(self, text: str) -> list[str]:
        """As bytes, since torch's collectives for objects unpickle."""
        padded = text.encode(errors="replace")[:_LONGEST_TEXT].ljust(_LONGEST_TEXT, b"\0")
        ours = torch.tensor(list(padded), dtype=torch.uint8, device=self._device)
        everyones = [torch.empty_like(ours) for _ in range(self._ranks)]
        dist.all_gather(everyones, ours, group=self._group)
        return [bytes(part.tolist()).rstrip(b"\0").decode(errors="replace") for part in everyones]
