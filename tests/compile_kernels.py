"""Compiles the kernels at real shapes for a GPU that need not be here, and checks the machine code.

python -m tests.compile_kernels 90
"""

import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from edge.backends import blocks
from edge.backends.kernels import block_kernel, conv_kernel, pool_kernel
from edge.backends.ops import SMALL_TILE, TILES

NAMES = ("H", "OH", "C", "N", "KH", "STRIDE", "PAD", "SKIP", "BK")
STEM, EXPAND = (115, 112, 16, 64, 4, 1, 0, False, 64), (56, 56, 64, 256, 1, 1, 0, True, 64)
SPATIAL = (28, 14, 256, 256, 3, 2, 1, False, 128)
DENSE, STEP = (1, 1, 768, 3072, 1, 1, 0, False, 128), (1, 1, 576, 960, 1, 1, 0, False, 64)


def compile_kernel(kernel, types, constants, **options):
    signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind[0] == "*"}
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    compiled = triton.compile(ASTSource(kernel, signature, constants, aligned), target, options)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    registers, stack = (int(re.search(f"{name}:(\\d+)", usage)[1]) for name in ("REG", "STACK"))
    print(
        types["x"],
        *constants.values(),
        f"registers {registers} stack {stack} shared {compiled.metadata.shared}",
    )
    assert not re.search(r"(ld|st)\.global\S*\.[bus]8\b", compiled.asm["ptx"]), "it moves single bytes"
    return compiled.asm["ptx"], stack


def check_conv(shape, tile, element="i8", weight=None):
    sizes = dict(zip(NAMES, shape, strict=True)) | tile.kwargs
    sizes |= {"W": sizes["H"], "OW": sizes["OH"], "KW": sizes["KH"], "DILATION": 1, "RELU": True}
    types = dict.fromkeys(("x", "weight", "skip"), f"*{element}")
    types |= {
        "weight": f"*{weight or element}",
        "scale": "*fp32",
        "bias": "*fp32",
        "out": "*i8",
        "rows": "i32",
        "skip_scale": "fp32",
    }
    ptx, stack = compile_kernel(
        conv_kernel, types, sizes, num_warps=tile.num_warps, num_stages=tile.num_stages
    )
    assert re.search(r"mma\S*\.s32\.s8\.s8" if element == "i8" else r"mma\S*\.f32\.f16\.f16", ptx), (
        "no tensor cores"
    )
    assert stack == 0 or tile is TILES[-1], (
        "it spills"
    )  # The widest tile is for where the tuner finds it fits.


def check_block(side, narrow, tile):
    sizes = dict.fromkeys(("H", "W", "OH", "OW"), side) | dict.fromkeys(("C", "N", "NEXT", "BK"), narrow)
    sizes |= {"KH": 3, "KW": 3, "STRIDE": 1, "PAD": 1, "DILATION": 1, "WIDE": 4 * narrow, "RELUS": 0}
    names = block_kernel.arg_names[: block_kernel.arg_names.index("rows")]
    types = {name: "*fp32" if name.endswith(("scale", "bias")) else "*i8" for name in names}
    types |= {"rows": "i32", "skip_scale": "fp32"}
    options = {"num_warps": tile.num_warps, "num_stages": tile.num_stages}
    ptx, stack = compile_kernel(block_kernel, types, sizes | tile.kwargs, **options)
    assert re.search(r"mma\S*\.s32\.s8\.s8", ptx) and stack == 0


if __name__ == "__main__":
    check_block(56, 64, blocks.TILES[1])
    check_block(28, 128, blocks.TILES[0])
    check_conv(STEM, TILES[0])
    check_conv(EXPAND, TILES[3], "fp16")
    check_conv(DENSE, TILES[3])
    check_conv(STEP, SMALL_TILE, "fp16", "i8")
    for candidate in (SMALL_TILE, *TILES):
        check_conv(EXPAND, candidate)
        check_conv(SPATIAL, candidate)
    pool = {
        "H": 112,
        "W": 112,
        "C": 64,
        "OH": 56,
        "OW": 56,
        "SIZE": 3,
        "STRIDE": 2,
        "PAD": 1,
        "BM": 32,
        "BC": 64,
    }
    compile_kernel(pool_kernel, {"x": "*i8", "out": "*i8", "rows": "i32"}, pool)
