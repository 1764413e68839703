"""The file that holds what a device gave: an .npz of a JSON header and each instruction's operands and results."""

import io
import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from emulate.formats.elements import element_named, element_of
from numoe.outputs import FileKind, npz_header, user_path
from numoe.selftest.instructions import Products

VERSION = 1
RECORDING = FileKind("a self-test's file", lambda path: {"version", "arch"} <= npz_header(path, "header").keys())
_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)


def save(path: Path, header: dict[str, Any], measured: dict[str, Products]) -> None:
    arrays: dict[str, Any] = {}
    for name, products in measured.items():
        for part, array in products._asdict().items():
            if array is not None:  # An .npz has no names for FP8, so it gets the bits.
                kind = "e8m0" if array.dtype == _E8M0 else element_of(array, part).name
                arrays[f"{name}/{part}/{kind}"] = array.view(f"u{array.itemsize}")
    buffer = io.BytesIO()
    np.savez_compressed(buffer, header=json.dumps({"version": VERSION, **header}), **arrays)
    RECORDING.write(path, buffer.getvalue())


def load(path: Path) -> tuple[dict[str, Any], dict[str, Products]]:
    with np.load(user_path(path)) as file:
        header = json.loads(file["header"].item())
        if header["version"] != VERSION:
            raise ValueError(f"{path} has version {header['version']}; this numoe reads version {VERSION}")
        parts: dict[str, dict[str, np.ndarray]] = {}
        for key in file:
            if key != "header":
                name, part, kind = key.split("/")
                parts.setdefault(name, {})[part] = file[key].view(
                    _E8M0 if kind == "e8m0" else element_named(kind).dtype
                )
    return header, {name: Products(**arrays) for name, arrays in parts.items()}
