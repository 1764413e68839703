"""Records what the GPU's tensor cores give: `python -m tests.numoe.selftest.record_instructions FOLDER`.

FOLDER gets a file named after the architecture, which belongs in `recordings` beside this script. Many more tiles
than are recorded are compared with the emulator.
"""

import argparse
from pathlib import Path

import ptx.runtime.cuda
from numoe.selftest import recording
from numoe.selftest.instructions import INSTRUCTIONS, disagreement, measure


def record(folder, device, arch, run, rounds=64):
    recorded = {}
    for instruction in INSTRUCTIONS[arch]:
        products = measure(instruction, run, rounds)
        recorded[str(instruction)] = products.tiles(slice(len(instruction.corners)))
        print(f"{instruction}: {disagreement(products, arch) or f'all {products.d.size} results agree'}", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    recording.save(folder / f"{arch}.npz", {"device": device, "arch": arch}, recorded)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not ptx.runtime.cuda.gpus():
        parser.error(ptx.runtime.cuda.why_no_gpu())
    record(folder, ptx.runtime.cuda.gpus()[0].name, ptx.runtime.cuda.gpus()[0].arch, ptx.runtime.cuda.run)
