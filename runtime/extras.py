"""Turns the failures that any job can meet into one line: a missing extra, or a file that cannot be used."""

from collections.abc import Iterator
from contextlib import contextmanager

from edge.runtime.errors import EdgeError, one_line

_MODULES = {
    "export": "huggingface_hub onnx onnx_ir onnxscript safetensors timm torch torchvision transformers",
    "summarize": "jinja2 scipy sklearn",
    "serve": "fastapi prometheus_client pydantic starlette uvicorn",
    "ray": "pandas pyarrow ray",
}
_EXTRA_OF = {module: extra for extra, modules in _MODULES.items() for module in modules.split()}


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in _EXTRA_OF:
            raise
        remedy = f"in edge's source folder, run: pip install '.[{_EXTRA_OF[module]}]'"
        raise EdgeError(f"this needs {module}; {remedy}") from error
    except OSError as error:
        raise EdgeError(one_line(error)) from error
