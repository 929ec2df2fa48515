"""Checks that a release of TensorRT's bindings has every name that the runtime uses of TensorRT.

python .ci/tensorrt_names.py FOLDER_WITH_THE_BINDINGS

The bindings import without a GPU or TensorRT itself, if an empty library stands in for it.
"""

import ast
import ctypes
import re
import subprocess
import sys
from collections.abc import Iterator
from functools import reduce
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

SOURCES = ("runtime/backends/engine_builder.py", "runtime/backends/tensorrt.py")
MODULE = ("trt", "tensorrt()")
CLASSES = {
    "builder": "Builder",
    "config": "IBuilderConfig",
    "context": "IExecutionContext",
    "engine": "ICudaEngine",
    "parser": "OnnxParser",
    "profile": "IOptimizationProfile",
    "self._runtime": "Runtime",
}
"""What the variables in those files hold."""


def used_names(node: ast.AST) -> Iterator[str]:
    """As paths from the module. What only TensorRT-RTX runs is left out."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "is_rtx()":
        return
    if isinstance(node, ast.Attribute) and re.fullmatch(r"(tensorrt\(\))?[\w.]+", text := ast.unparse(node)):
        for start, meaning in (dict.fromkeys(MODULE, "") | CLASSES).items():
            if text.startswith(f"{start}."):
                yield (meaning + text.removeprefix(start)).lstrip(".")
    for child in ast.iter_child_nodes(node):
        yield from used_names(child)


def imported(folder: Path) -> ModuleType:
    binary = folder / "tensorrt_bindings/tensorrt.so"
    needs = subprocess.check_output(["readelf", "--dynamic", "--dyn-syms", "--wide", binary], text=True)
    functions = set(re.findall(r"GLOBAL +DEFAULT +UND ((?:create|get|init)[A-Z]\w+)$", needs, re.MULTILINE))
    source = "".join(f"void* {name}() {{ return 0; }}" for name in functions)
    with TemporaryDirectory() as scratch:
        for name in re.findall(r"\[(libnv\S+)\]", needs):
            command = [
                "gcc",
                "-shared",
                "-fPIC",
                f"-Wl,-soname,{name}",
                "-xc",
                "-",
                "-o",
                f"{scratch}/{name}",
            ]
            subprocess.run(command, input=source, text=True, check=True)
            ctypes.CDLL(f"{scratch}/{name}")
    sys.path.insert(0, str(folder))
    return import_module("tensorrt_bindings")


def main(folder: Path) -> None:
    bindings = imported(folder)
    names = {name for file in SOURCES for name in used_names(ast.parse(Path(file).read_bytes()))}
    for name in sorted(names):
        reduce(getattr, name.split("."), bindings)
    print(f"TensorRT {bindings.__version__} has all {len(names)} names")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
