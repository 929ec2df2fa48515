"""An option either takes effect or is refused, and a wrong checkpoint gets one line."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch

from edge import EdgeError
from edge.export import export
from edge.models import model_class
from tests.conftest import HAS_GPU

TRAIN = "train --data d --out {tmp}/out --model"
EXPORT = "export --out {tmp}/out --model"


@pytest.fixture(scope="module")
def stored_checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(Path(__file__).parent / "stored/format-1.tar.xz", folder, filter="data")
    return folder / "checkpoint"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("eval --data d --results r --shuffle-images", "--shuffle-images needs a bundle"),
        ("eval --data d --results r --episodes 5", "--episodes needs a bundle"),
        ("eval bundle --data d --ways 5", "--ways goes with --episodes"),
        ("eval bundle --data a --data=b", "--data is given 2 times"),
        ("run bundle --manifest a --manifest b", "--manifest is given 2 times"),
        (f"{EXPORT} vqa_relation --int8 --calib a --calib b", "--calib is given 2 times"),
        ("summarize captions.txt --every 2", "--every is for a bundle and one video"),
        ("summarize bundle {tmp} --every 2", "--every is for a bundle and one video"),
        (f"{TRAIN} vqa_relation --questions-each 5", "--questions-each goes with --teacher"),
        (f"{TRAIN} vqa_relation --teacher t --questions-each 5", "--questions-each goes with --questions"),
        (f"{TRAIN} classify_resnet --epochs 5", "--epochs has no effect"),
        (f"{TRAIN} vqa_relation --set detector=mine.pth", "no effect without --regions faster_rcnn"),
        (f"{TRAIN} vqa_relation --regions grid --set regions=precomputed", "contradicts"),
        (f"{TRAIN} video_deliberation --set attention=dense --set threshold=1", "without attention=explicit"),
        (f"{EXPORT} vqa_relation --max-drop 2", "add --int8"),
        (f"{EXPORT} vqa_relation --int8 --random-weights --max-drop 2", "add --calib"),
        (f"{EXPORT} classify_resnet --set weights=tuned", "only in `edge train`"),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(cli, tmp_path, command, cause):
    result = cli(*(word.format(tmp=tmp_path) for word in command.split()))
    assert result.status == 2 and cause in result.err and len(result.err.splitlines()) == 1


def test_a_setting_is_taken_with_the_one_that_switches_it_on():
    settings = model_class("vqa_relation").defaults.changed({"proposals": "40", "regions": "faster_rcnn"})
    assert settings.proposals == 40


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_a_named_gpu_is_not_swapped_for_the_cpu(stored_checkpoint, tmp_path):
    with pytest.raises(EdgeError, match="cannot use --device 1"):
        export(checkpoint=stored_checkpoint, out=tmp_path / "out", int8=True, calib=tmp_path, device=1)


def set_ranges(value):
    def damage(folder):
        document = json.loads((folder / "checkpoint.json").read_text())
        document["calibration"]["ranges"] = value
        (folder / "checkpoint.json").write_text(json.dumps(document))

    return damage


def poison_weights(folder):
    weights = safetensors.torch.load((folder / "weights.safetensors").read_bytes())
    weights["answerer.classify.bias"][0] = float("nan")
    safetensors.torch.save_file(weights, folder / "weights.safetensors")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (set_ranges([]), "is damaged: .*; copy or train it again"),
        (set_ranges({}), "made for other stages"),
        (set_ranges({"encode": {}}), "made for other layers"),
        (lambda folder: safetensors.torch.save_file({}, folder / "calibration.safetensors"), "other layers"),
        (poison_weights, "classify.bias holds NaN"),
    ],
)
def test_a_checkpoint_whose_parts_do_not_fit_is_refused(stored_checkpoint, tmp_path, damage, cause):
    folder = shutil.copytree(stored_checkpoint, tmp_path / "checkpoint")
    damage(folder)
    with pytest.raises(EdgeError, match=cause):
        export(checkpoint=folder, out=tmp_path / "out", int8=True, target="cpu")
    assert not (tmp_path / "out").exists()


def test_a_file_or_an_adapter_is_not_taken_for_a_pretrained_model(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    for given, cause in ((tmp_path, "LoRA adapter"), (tmp_path / "adapter_config.json", "is a file")):
        with pytest.raises(EdgeError, match=cause):
            export("vqa_blip", checkpoint=given, out=tmp_path / "out")


def test_the_python_call_names_a_missing_extra(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "edge.export.bundle_writer", raising=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(EdgeError, match=r"needs onnx; .* pip install '\.\[export\]'"):
        export("vqa_relation", out=tmp_path / "out")


def test_the_current_folder_is_not_swapped_from_under_the_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(EdgeError, match=r"current folder; choose an --out inside"):
        export("vqa_relation", out=".")
