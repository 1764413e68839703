"""NumPy counts no writes, so an array is held read-only for as long as a copy of it is in use."""

from collections.abc import Iterable
from contextlib import suppress
from weakref import WeakValueDictionary, finalize

import numpy as np

_locks: WeakValueDictionary[int, "WriteLock"] = WeakValueDictionary()


class WriteLock:
    """Over some views of one block of memory. They become writable again when it is dropped."""

    def __init__(self, root: np.ndarray) -> None:
        self._root = root  # So that its id stays its own.
        self._openings = 0
        self._views: dict[int, np.ndarray] = {}
        finalize(self, _unlock, self._views).atexit = False

    def add(self, view: np.ndarray) -> None:
        if view.flags.writeable:
            self._openings += id(view) in self._views
            self._views[id(view)], view.flags.writeable = view, False

    def openings(self) -> int:
        """How often the owner has made one of the views writable, and so may have written to it."""
        for view in self._views.values():
            if view.flags.writeable:
                self.add(view)
        return self._openings


def lock(array: np.ndarray, aliases: Iterable[np.ndarray]) -> WriteLock:
    """Makes an array read-only, with the arrays that it is a view of and some other views."""
    chain = bases_of(array)
    held = _locks.get(id(chain[-1])) or _locks.setdefault(id(chain[-1]), WriteLock(chain[-1]))
    for view in (*reversed(chain), *aliases):
        held.add(view)
    return held


def bases_of(array: np.ndarray) -> list[np.ndarray]:
    """The array, the one that it is a view of, and so on."""
    chain = [array]
    while isinstance(base := chain[-1].base, np.ndarray):
        chain.append(base)
    return chain


def _unlock(views: dict[int, np.ndarray]) -> None:
    for view in sorted(views.values(), key=lambda view: len(bases_of(view))):  # A view needs a writable base.
        with suppress(ValueError):  # NumPy refuses for memory that it borrowed without the buffer protocol.
            view.flags.writeable = True
