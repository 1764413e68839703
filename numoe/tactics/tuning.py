"""The tuning file: a line of JSON for each case that `numoe tune` timed. Like the kernels, this needs a CUDA extra.

A line that cannot be used is a miss. It is never an error, and never costs another line. Where a function takes a
`source`, that identifies the code of the kernels and their compiler.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, get_type_hints

from numoe.tactics import table
from numoe.tactics.model import Problem
from numoe.tactics.tiles import Tactic
from ptx.device import Device
from ptx.runtime.cache import cache_folder
from ptx.runtime.files import write_atomically

VERSION = 1
REACH = 2  # An entry has a say in calls with up to this many times more or fewer slots.


class Key(NamedTuple):
    gpu: str
    multiprocessors: int
    format: str
    experts: int
    hidden: int
    width: int


class Entry(NamedTuple):
    key: Key
    slots: int
    source: str
    tactic: str


_FIELDS = {"version": int, **get_type_hints(Key), "slots": int, "source": str, "tactic": str}


def tuning_file() -> Path:
    return Path(os.environ.get("NUMOE_TUNING_FILE") or cache_folder() / "tuning.jsonl").expanduser()


def entry_for(device: Device, problem: Problem, tactic: str, source: str) -> Entry:
    return Entry(_key(device, problem), problem.slots, _stamp(device.arch, problem.kernels.name, source), tactic)


def tuned_tactics(device: Device, problem: Problem, source: str) -> set[str]:
    """The winner at the problem's slots, or else those at the nearest counts on both sides; none for a miss."""
    if len(problem.gemms) != 2:
        return set()
    saved = _entries().get(_key(device, problem), ())
    winners = {entry.slots: entry.tactic for entry in saved if not why_missed(entry, device, source)}
    below = [slots for slots in winners if slots <= problem.slots <= REACH * slots]
    above = [slots for slots in winners if problem.slots <= slots <= REACH * problem.slots]
    return {winners[max(below)], winners[min(above)]} if below and above else set()


def ever_tuned() -> set[str]:
    """Every tactic that the file names."""
    return {entry.tactic for entries in _entries().values() for entry in entries}


def why_missed(entry: Entry | None, device: Device, source: str) -> str | None:
    if entry is None:
        return "damaged, or of another version"
    key = entry.key
    if (key.gpu, key.multiprocessors) != (device.name, device.multiprocessors):
        return f"for another GPU, {key.gpu} with {key.multiprocessors} multiprocessors"
    if entry.source != _stamp(device.arch, key.format, source):
        return "stale: the kernels or their compiler have changed"
    if entry.tactic not in _tactics(device.arch, key.format):
        return f"{key.format} has no tactic {entry.tactic!r}"
    return None


def parse(line: bytes) -> Entry | None:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict) or any(type(fields.get(name)) is not kind for name, kind in _FIELDS.items()):
        return None
    key = Key(*(fields[name] for name in Key._fields))
    return Entry(key, fields["slots"], fields["source"], fields["tactic"]) if fields["version"] == VERSION else None


def read_lines(path: Path) -> list[bytes]:
    contents = path.read_bytes() if path.exists() else b""
    return contents.removesuffix(b"\n").split(b"\n") if contents else []


def save(entries: Iterable[Entry]) -> None:
    """Replaces the lines for the same cases, and keeps all others: another GPU or version may share the file."""
    from filelock import FileLock  # It imports asyncio, which a call that only reads should not wait for.

    path = tuning_file().resolve()
    new = {(entry.key, entry.slots): entry for entry in entries}
    with FileLock(f"{path}.lock"):  # Another process may be saving its own.
        lines = [line for line in read_lines(path) if (old := parse(line)) is None or (old.key, old.slots) not in new]
        for key, slots, source, tactic in new.values():
            fields = {"version": VERSION, **key._asdict(), "slots": slots, "source": source, "tactic": tactic}
            lines.append(json.dumps(fields).encode())
        write_atomically(path, b"".join(line + b"\n" for line in lines))


def _key(device: Device, problem: Problem) -> Key:
    width, hidden, _ = problem.gemms[0]
    return Key(device.name, device.multiprocessors, problem.kernels.name, problem.experts, hidden, width)


def _tactics(arch: str, name: str) -> dict[str, Tactic]:
    return next((kernels.tactics for kernels in table.entries(arch) if kernels.name == name), {})


@lru_cache(maxsize=64)
def _stamp(arch: str, name: str, source: str) -> str:
    """A tactic's name may come to stand for another tile, so the list of tactics counts as source."""
    return hashlib.sha256(f"{source} {_tactics(arch, name)}".encode()).hexdigest()[:16]


def _entries() -> dict[Key, list[Entry]]:
    path = tuning_file()
    try:
        status = path.stat()
        return _read_entries(path, (status.st_ino, status.st_mtime_ns, status.st_size))
    except OSError:
        return {}


@lru_cache(maxsize=1)
def _read_entries(path: Path, stamp: tuple[int, ...]) -> dict[Key, list[Entry]]:
    entries: dict[Key, list[Entry]] = {}
    for entry in filter(None, map(parse, read_lines(path))):
        entries.setdefault(entry.key, []).append(entry)
    return entries
