"""Records what an H100 gives for each probe: `python -m tests.ptx.interpreter.record_h100 FOLDER`.

FOLDER gets h100.json, which belongs beside this file, and each probe's full results. Labels on which the interpreter
differs are printed. Each probe has a process of its own, because a fault on a GPU spoils the whole process.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import ptx
import ptx.runtime.cuda
from tests.ptx.interpreter.probes import PROBES

SECONDS_FOR_A_PROBE = 90


def record_one(name, folder):
    probe = PROBES[name]()
    results = probe.run(ptx.runtime.cuda.run)
    np.savez_compressed(folder / f"{name}.npz", **results)
    on_gpu, interpreted = probe.digests(results), probe.digests(PROBES[name]().run(ptx.interpret))
    differing = [label for label in on_gpu if on_gpu[label] != interpreted[label]]
    print(f"{len(differing)} of {len(on_gpu)} results differ", *differing[:20], sep="\n    ")


def record_apart(name, folder):
    command = [sys.executable, "-m", __spec__.name, folder, "--probe", name]
    try:
        finished = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS_FOR_A_PROBE)
    except subprocess.TimeoutExpired:
        return f"{name}: timed out"
    return f"{name}: {finished.stderr[-400:] if finished.returncode else finished.stdout}".rstrip()


def record_all(folder):
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(6) as pool:
        for outcome in pool.map(lambda name: record_apart(name, folder), PROBES):
            print(outcome, flush=True)
    recorded = {
        name: PROBES[name]().digests(np.load(path)) for name in PROBES if (path := folder / f"{name}.npz").exists()
    }
    recording = {"version": 1, "gpu": ptx.runtime.cuda.gpus()[0].name, "probes": recorded}
    (folder / "h100.json").write_text(json.dumps(recording, indent=0) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--probe", choices=PROBES, help="run only this one, in this process")
    arguments = parser.parse_args()
    if arguments.probe:
        record_one(arguments.probe, arguments.folder)
    else:
        record_all(arguments.folder)
