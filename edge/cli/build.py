"""`edge build`."""

from typing import Annotated

from typer import Option

from edge.cli.options import (
    BundlePath,
    Device,
)


def build(
    bundle: BundlePath,
    max_batch: Annotated[
        int | None, Option("--max-batch", "--batch-size", help="By default, the backend's own batch size.")
    ] = None,
    workspace: Annotated[
        int | None, Option(metavar="MIB", help="The most scratch memory for a layer.")
    ] = None,
    device: Device = 0,
) -> None:
    """Build TensorRT engines ahead of the first load. Later loads keep to these limits."""
    from edge.runtime.backends.engines import build_engines
    from edge.runtime.bundle import Bundle

    print(build_engines(Bundle(bundle), device, max_batch, workspace))
