"""The `edge` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import io
import logging
import re
import sys
import warnings
from collections.abc import Sequence

import typer

from edge.cli import bench, build, doctor, evaluate, export, models, profile, run, serve, summarize, train
from edge.runtime.errors import EdgeError, one_line

app = typer.Typer(
    help="Take vision-language models to checked INT8 engines, and run them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("export")(export.export)
app.command("run")(run.run)
app.command("eval")(evaluate.evaluate)
app.command("train")(train.train)
app.command("prune")(train.prune)
app.command("build")(build.build)
app.command("bench")(bench.bench)
app.command("summarize")(summarize.summarize)
app.command("serve")(serve.serve)
app.command("profile")(profile.profile)
app.command("doctor")(doctor.doctor)
app.command("models")(models.models)

_EXTRA_OF = {
    **dict.fromkeys(("torch", "timm", "onnx", "onnxscript", "safetensors", "huggingface_hub"), "export"),
    **dict.fromkeys(("jinja2", "sklearn"), "summarize"),
    **dict.fromkeys(("fastapi", "prometheus_client", "pydantic", "starlette", "uvicorn"), "serve"),
    **dict.fromkeys(("ray", "pyarrow", "pandas"), "ray"),
}
_RAY_ADDRESS = re.compile(r"auto|local|ray://.+|[^/]+:\d+")


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 if all was done, 1 if some inputs failed, and 2 if nothing could run."""
    log = logging.getLogger("edge")
    log.handlers, log.propagate = [logging.StreamHandler(sys.stderr)], False
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", module="PIL")  # A damaged image is reported as that input's error.
    try:
        given = _with_ray_address(sys.argv[1:] if arguments is None else arguments)
        app(given, prog_name="edge", obj=given)
    except EdgeError as error:
        cause = str(error)
    except ModuleNotFoundError as error:
        if not (extra := _EXTRA_OF.get((error.name or "").partition(".")[0])):
            raise
        cause = f"this command needs {error.name}; in edge's source folder, run: pip install '.[{extra}]'"
    except OSError as error:
        cause = one_line(error)
    print(f"error: {cause}", file=sys.stderr)
    sys.exit(2)


def _with_ray_address(arguments: Sequence[str]) -> list[str]:
    """Typer has no option whose value may be left out."""
    pairs = zip(arguments, [*arguments[1:], ""], strict=False)
    return ["--ray=local" if a == "--ray" and not _RAY_ADDRESS.fullmatch(b) else a for a, b in pairs]
