"""Fuzzes real kernels: numoe's own, vLLM's Triton kernel and transformers' expert implementations.

    python experiments/studies/fuzz_peers.py cuda vllm --vllm path/to/fused_moe.py --jobs 14 --seconds 30    # on a GPU
    python experiments/studies/fuzz_peers.py transformers interpret

Each job is a `numoe fuzz` command. A finding is replayed in a new process. If it names a feature, the job goes on
with that feature turned off.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

KERNELS = Path(__file__).with_name("peer_kernels.py")
ON_GPU = "--arrays torch:cuda"
SUITES = {
    "cuda": [
        *(f"cuda.experts {ON_GPU} --format {format}" for format in ("fp8_block", "bf16", "fp16")),
        *(f"cuda.grouped_gemm {ON_GPU} --target grouped_gemm --format {format}" for format in ("fp8_block", "bf16")),
        f"cuda.router {ON_GPU} --target router",
        f"cuda.quantizer {ON_GPU} --target quantizer",
    ],
    # Triton compiles anew for each of these sizes, so each job keeps to one set. FP8 needs whole blocks of width.
    "vllm": [
        f"vllm {ON_GPU} --format {format} --hidden {hidden} --width {width} --top-k {top_k}"
        for format, hidden, width, top_k in [
            ("fp8_block", 256, 256, 2),
            ("fp8_block", 160, 128, 3),
            ("fp8_block", 384, 384, 1),
            ("bf16", 160, 224, 2),
            ("fp16", 256, 96, 4),
        ]
    ],
    "transformers": [
        "eager --arrays torch --format bf16",
        "grouped_mm --arrays torch --format bf16",
        "batched_mm --arrays torch --format bf16 --tokens 0-300",  # It copies an expert's weights for every slot.
    ],
    "interpret": ["interpret.experts --tokens 0-40 --num-experts 1-4 --hidden 32-256 --width 32-256 --examples 60"],
}


def numoe_fuzz(*words: Any) -> dict[str, Any]:
    command = [sys.executable, "-m", "numoe", "fuzz", "--json", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    if not done.stdout:
        raise RuntimeError(done.stderr[-1500:])
    return json.loads(done.stdout)


def run_job(number: int, job: str, arguments: argparse.Namespace) -> str:
    name, *options = job.split()
    kernel, lines, without = f"{KERNELS}:{name}", [job], []
    deadline = time.monotonic() + arguments.seconds
    try:
        while (seconds := deadline - time.monotonic()) > arguments.seconds / 4:
            path = arguments.out / f"finding-{number}-{len(without)}.npz"
            report = numoe_fuzz(
                kernel, *options, "--time-limit", seconds, "--save", path, "--without", ",".join(without)
            )
            if report["ok"]:
                lines += [f"no fault in {report['examples']} cases", *report["remarks"], *report["unchecked"]]
                break
            (finding,) = report["findings"]
            verdict = "does NOT reproduce" if numoe_fuzz(kernel, "--replay", path)["ok"] else "reproduces"
            lines.append(
                f"case {report['examples']}, {finding['pitfall']}, {verdict}: {finding['evidence'][:300]} "
                f"({finding['case']}; {finding['check']}; {finding['features']}; {path.name})"
            )
            if not finding["turn_off"]:
                break
            without.append(finding["turn_off"])
    except RuntimeError as error:
        lines.append(f"FAILED: {error}")
    return "\n    ".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--vllm", type=Path, help="vLLM's fused_moe.py (default: the installed package's)")
    parser.add_argument("--jobs", type=int, default=1, help="how many jobs run at once")
    parser.add_argument("--seconds", type=float, default=900, help="the time limit of each job")
    parser.add_argument("--out", type=Path, default=Path("findings"), help="the folder for findings")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    if arguments.vllm:
        os.environ["VLLM_FUSED_MOE"] = str(arguments.vllm)
    jobs = [job for suite in arguments.suites for job in SUITES[suite]]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for done in as_completed([pool.submit(run_job, number, job, arguments) for number, job in enumerate(jobs)]):
            print(done.result(), flush=True)


if __name__ == "__main__":
    main()
