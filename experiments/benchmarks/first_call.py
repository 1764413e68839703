"""Times a layer's first call on the GPU: with an empty compile cache, and from that cache in a later process.

    python experiments/benchmarks/first_call.py [--format fp8_block] [--tokens 1 64 4096]

Each figure comes from a process of its own, for a layer of Granite's shape in host memory. The call includes importing
the GPU's backend, starting the driver, compiling or loading kernels, and uploading the weights. The imports that make
the layer are timed apart.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time


def time_first_call(format: str, tokens: int) -> None:
    start = time.perf_counter()
    import numoe
    from numoe.testing import synthetic_layer, synthetic_tokens

    imports = time.perf_counter() - start

    layer = synthetic_layer(format, experts=32, hidden=1024, width=512, routing=numoe.Routing(top_k=8))
    x = synthetic_tokens(tokens, 1024)
    start = time.perf_counter()
    layer(x, backend="cuda")
    print(f"{time.perf_counter() - start:.2f} s (imports {imports:.2f} s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", default="fp8_block")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 64, 4096])
    parser.add_argument("--here", action="store_true", help="time one call in this process, with the cache as it is")
    arguments = parser.parse_args()
    if arguments.here:
        return time_first_call(arguments.format, arguments.tokens[0])
    for tokens in arguments.tokens:
        command = [sys.executable, __file__, "--here", "--format", arguments.format, "--tokens", str(tokens)]
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"NUMOE_CACHE_DIR": cache}
            cold, later = (subprocess.check_output(command, env=environment, text=True).strip() for _ in range(2))
        print(f"{arguments.format}, {tokens} tokens: cold {cold}; later {later}", flush=True)


if __name__ == "__main__":
    main()
