"""Keeps a compiled peer compiled. Past its recompile limit, Dynamo would only warn and run it eagerly."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from edge.runtime.errors import EdgeError

COMPILED_PEERS = ("torch-compile", "torch-dataloader", "torch-nvjpeg", "transformers-compile")
RECOMPILE_LIMIT = 64
"""For one function at one batch size, over all peers and all lengths of input."""


class EagerFallbackError(EdgeError):
    """A peer that is named as compiled would have been timed uncompiled."""


@contextmanager
def compiler_settings(peer: str) -> Iterator[None]:
    """Holds for all of a peer's calls, since any may compile. The `cuda` backend runs outside it."""
    if peer not in COMPILED_PEERS:
        yield
        return
    from torch._dynamo import config as dynamo_config
    from torch._dynamo.exc import FailOnRecompileLimitHit
    from torch._inductor import config as inductor_config

    if dynamo_config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        raise EagerFallbackError(
            f"{peer} would run eagerly; unset TORCH_COMPILE_DISABLE and TORCHDYNAMO_DISABLE"
        )
    strict = dynamo_config.patch(
        recompile_limit=RECOMPILE_LIMIT, fail_on_recompile_limit_hit=True, suppress_errors=False
    )
    try:
        with strict, inductor_config.patch(freezing=peer.startswith("torch-")):
            yield
    except FailOnRecompileLimitHit as error:
        raise EagerFallbackError(
            f"{peer} would run eagerly after {RECOMPILE_LIMIT} recompilations; "
            "give inputs of fewer lengths, or leave it out with --peer"
        ) from error


def forget_compiled_code() -> None:
    """Dynamo counts recompilations by function, for the life of the process."""
    import torch

    torch.compiler.reset()
