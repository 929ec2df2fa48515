"""The compiled peers of `edge bench` are timed compiled, or not at all."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from edge.bench import compilation


@pytest.fixture
def bench(cli, tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "stored/format-1.tar.xz", tmp_path)
    photo = Path(__file__).parents[1] / "examples/cat.jpg"
    (tmp_path / "rows.csv").write_text(f"image,question\n{photo},What colour is it?\n")
    options = ["--data", tmp_path / "rows.csv", "--backend=cpu", "--peer=torch-compile", "--seconds=0.01"]
    return partial(cli, "bench", tmp_path / "bundle", *options, "--json")


def test_a_peer_is_compiled_and_frozen_at_every_batch_size(bench, monkeypatch):
    """Dynamo is real, with a limit of one. Inductor, which would take minutes, is left out."""
    frozen = []

    def backend(graph, inputs):
        frozen.append(torch._inductor.config.freezing)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(compilation, "RECOMPILE_LIMIT", 1)
    with torch._dynamo.config.patch(recompile_limit=1):
        (result,) = bench("--batch-size=1", "--batch-size=2").lines
    assert frozen == [True, True] and not result["skipped"] and len(result["rows"]) == 8


def test_a_peer_past_the_recompile_limit_is_an_error(bench, monkeypatch):
    monkeypatch.setattr(compilation, "RECOMPILE_LIMIT", 0)
    result = bench("--batch-size=1")
    assert (result.status, result.out) == (2, "") and "torch-compile would run eagerly" in result.err


def test_a_disabled_compiler_is_an_error(bench, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    result = bench("--batch-size=1")
    assert (result.status, result.out) == (2, "") and "unset TORCH_COMPILE_DISABLE" in result.err
