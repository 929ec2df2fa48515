"""From a model or a checkpoint to a bundle, in one call: `export`. Importing this loads no heavy library."""

from edge.export.api import export

__all__ = ["export"]
