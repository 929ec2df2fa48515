"""Whatever happens to a cache, the result is that of a run with none."""

import copy
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from edge.datasets.archives import unpacked
from edge.models import hub
from edge.models.sources import random_checkpoint
from edge.runtime.media import Images
from edge.training.features import encode_sources
from edge.training.loop import Schedule, fit
from edge.training.teacher import Teacher


def zero_the_end(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


DAMAGE = {
    "deleted": os.unlink,
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": zero_the_end,
}


@pytest.fixture(params=DAMAGE)
def damage(request):
    return DAMAGE[request.param]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def untrained():
    changes = {"backbone": "test_resnet", "image_size": "96", "width": "32"}
    return random_checkpoint("vqa_relation", changes).model


@pytest.mark.parametrize("name", ["features.f16", "progress.json", "encoder.safetensors"])
def test_features_are_made_again(untrained, photos, cache, name, damage):
    def encode():
        return np.array(encode_sources(copy.deepcopy(untrained), photos[:8], adapt_on=photos[:8]).values)

    expected = encode()
    (file,) = cache.glob(f"features/*/{name}")
    damage(file)
    assert expected.std() > 0.1
    np.testing.assert_array_equal(encode(), expected)


def test_features_do_not_outlive_the_fit_that_made_them(untrained, photos, cache):
    encode_sources(copy.deepcopy(untrained), photos[:8], adapt_on=photos[:8])
    next(cache.glob("features/*/encoder.safetensors")).unlink()
    model = copy.deepcopy(untrained)
    adapt = model.adapt_encoder
    model.adapt_encoder = lambda images: adapt(part // 2 for part in images)
    found = encode_sources(model, photos[:8], adapt_on=photos[:8]).values
    np.testing.assert_array_equal(found, encode_sources(model, photos[:8]).values)


@pytest.mark.parametrize("name", ["labels.jsonl", "progress.json"])
def test_labels_are_made_again(bundle, photos, tmp_path, name, damage):
    rows = tmp_path / "rows.jsonl"
    rows.write_text(
        "\n".join(json.dumps({"image": str(p), "question": "What colour is it?"}) for p in photos[:4])
    )
    labels = Teacher(bundle).label("vqa", Images(96), [rows])
    damage(labels.with_name(name))
    lines = Teacher(bundle).label("vqa", Images(96), [rows]).read_text().splitlines()
    assert [json.loads(line)["answer"] for line in lines] == ["red", "green", "blue", "yellow"]


def test_an_archive_is_unpacked_again(photos, tmp_path, damage):
    (tmp_path / "set").mkdir()
    shutil.copy(photos[0], tmp_path / "set/a.jpg")
    archive = Path(shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set"))
    file = unpacked(archive) / "a.jpg"
    written = file.stat().st_mtime_ns
    assert (unpacked(archive) / "a.jpg").stat().st_mtime_ns == written
    damage(file)
    if file.exists():
        os.utime(file, ns=(written, written + 10**9))  # The clock may not have ticked.
    assert (unpacked(archive) / "a.jpg").read_bytes() == photos[0].read_bytes()


def train(resume):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64))
    fit(
        model,
        Schedule(2, 8, 0.01),
        lambda: torch.randn(3, 8, 4) + 5,
        lambda x: model(x)[0].sum(),
        str,
        resume,
    )
    return model.state_dict()


def test_a_run_stopped_after_its_last_epoch_keeps_its_batchnorm_statistics(tmp_path):
    unbroken = train(tmp_path / "a.resume")
    torch.testing.assert_close(train(tmp_path / "a.resume"), unbroken, rtol=0, atol=0)


def test_a_damaged_resume_file_starts_training_again(tmp_path, damage):
    unbroken = train(tmp_path / "a.resume")
    damage(tmp_path / "a.resume")
    torch.testing.assert_close(train(tmp_path / "a.resume"), unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_cut_download_is_fetched_again(tmp_path, monkeypatch, name):
    whole = (
        b'{"architecture": "a"}' if name == "config.json" else safetensors.torch.save({"w": torch.ones(99)})
    )

    def from_the_hub(repository, file, revision, force_download=False):
        if force_download:
            (tmp_path / file).write_bytes(whole)
        return tmp_path / file

    monkeypatch.setattr(hub, "hf_hub_download", from_the_hub)
    (tmp_path / name).write_bytes(whole[:-4])
    assert hub.download("a/b", name, "main").read_bytes() == whole
