"""A finding as an .npz file that NumPy alone opens, without pickle. docs/fuzzing.md gives the layout."""

import io
import json
import platform
import sys
import zipfile
import zlib
from collections.abc import Mapping
from importlib import metadata
from os import PathLike
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from numoe.fuzzing.case import Arrays, Symptom
from numoe.fuzzing.features import CHECKS
from numoe.fuzzing.findings import Finding
from numoe.fuzzing.isolation import CALL_TIMEOUT
from numoe.fuzzing.precision import PRECISIONS
from numoe.fuzzing.targets import TARGETS

KIND, VERSION = "numoe finding", 1
_LIBRARIES = ("numoe", "numpy", "ml_dtypes", "numba", "hypothesis", "torch", "triton")
_MOST_BYTES = 2**33
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, AttributeError, TypeError, ValueError, RuntimeError)


class _Refusal(ValueError):
    pass


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "platform": platform.platform()}
    for name in _LIBRARIES:
        if name in sys.modules:
            versions[name] = next((found.version for found in metadata.distributions(name=name)), "not installed")
    return versions


def save_finding(finding: Finding, path: str | PathLike[str]) -> None:
    calls = {f"history/{index}": case for index, case in enumerate(finding.history)} | {"case": finding.case}
    groups: dict[str, Mapping[str, np.ndarray]] = {prefix: case.arrays for prefix, case in calls.items()}
    groups |= {"expected": finding.expected, "seen": finding.seen}
    arrays = {f"{prefix}/{name}": array for prefix, group in groups.items() for name, array in group.items()}
    # NumPy knows neither bfloat16 nor FP8, so they are stored as their bits.
    foreign = {name: array.dtype.name for name, array in arrays.items() if hasattr(ml_dtypes, array.dtype.name)}
    arrays |= {name: arrays[name].view(f"u{arrays[name].itemsize}") for name in foreign}
    header = {"kind": KIND, "version": VERSION, "target": finding.case.target, "format": finding.case.format}
    options = {prefix: case.options for prefix, case in calls.items()}
    details = {"arrays": finding.arrays, "call_timeout": finding.call_timeout, "options": options}
    about = header | finding.as_dict() | details | {"dtypes": foreign, "versions": _versions()}
    buffer = io.BytesIO()  # A failure while packing then leaves an older file as it was.
    np.savez_compressed(buffer, about=np.array(json.dumps(about)), **arrays)  # type: ignore[arg-type]
    Path(path).write_bytes(buffer.getbuffer())


def load_finding(path: str | PathLike[str]) -> Finding:
    with open(path, "rb") as file:
        try:
            if file.read(2) != b"PK":
                raise _Refusal("it is not an .npz archive")
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return _read(archive)
        except _Refusal as refusal:
            raise ValueError(f"cannot replay {path}: {refusal}") from None
        except (*_DAMAGE, OSError, MemoryError) as error:
            reason = f"it is cut off or damaged ({type(error).__name__}: {error})"
            raise ValueError(f"cannot replay {path}: {reason}") from error


def _read(archive: Any) -> Finding:
    if sum(member.file_size for member in archive.zip.infolist()) > _MOST_BYTES:
        raise _Refusal(f"it unpacks to more than {_MOST_BYTES >> 30} GiB")
    about = json.loads(archive["about"].item()) if "about" in archive else {}
    if about.get("kind") != KIND:
        raise _Refusal("it is not a finding that numoe saved")
    if about["version"] != VERSION:
        raise _Refusal(f"it has version {about['version']!r}, and this numoe reads version {VERSION}; upgrade numoe")
    for name, known in (("target", TARGETS), ("format", PRECISIONS), ("check", ("call", "batch", *CHECKS))):
        if about[name] not in known:
            reason = f"{name} must be one of {', '.join(known)}, not {about[name]!r}"
            raise _Refusal(f"its {reason}; a later numoe may have saved it")

    groups: dict[str, Arrays] = {}
    for key in archive:
        prefix, _, name = key.rpartition("/")
        dtype = about["dtypes"].get(key)
        groups.setdefault(prefix, {})[name] = archive[key].view(getattr(ml_dtypes, dtype)) if dtype else archive[key]
    target, format = TARGETS[about["target"]], about["format"]
    prefixes = [*(f"history/{index}" for index in range(len(about["history"]))), "case"]
    *history, case = calls = [target(format, groups[prefix], about["options"][prefix]) for prefix in prefixes]
    for call in calls:  # A missing or misshapen array is the file's fault, and must not be laid on the kernel.
        call.invoke(lambda *arguments, **options: None, call.arrays)
    if case.expected.keys() != groups["expected"].keys() or (about["check"] == "capture" and len(history) < 2):
        raise _Refusal("parts of it are missing")
    symptom = Symptom(about["symptom"], about["evidence"], groups.get("seen", {}))
    features, settings = tuple(about["features"]), (about["arrays"], float(about.get("call_timeout", CALL_TIMEOUT)))
    return Finding(about["pitfall"], case, tuple(history), about["check"], features, *settings, symptom)
