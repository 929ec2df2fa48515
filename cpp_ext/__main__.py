"""`python -m edge.cpp_ext build`"""

import argparse

from edge.cpp_ext.build import ARCHITECTURES, KernelError, cached_library, compile_library

parser = argparse.ArgumentParser(
    "python -m edge.cpp_ext", description="Build edge's CUDA kernels into its cache."
)
parser.add_argument("command", choices=["build"])
parser.add_argument("--arch", type=int, action="append", help=f"repeatable; by default {ARCHITECTURES}")
options = parser.parse_args()
try:
    print(compile_library(cached_library(), options.arch))
except (KernelError, OSError) as error:
    parser.exit(2, f"error: {error}\n")
