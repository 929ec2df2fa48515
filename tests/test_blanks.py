"""The models that fill a blank."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import edge
from edge.datasets.blanks import read_blanks
from edge.models import model_class
from edge.models.blanks import Reader
from edge.runtime.media import Clips
from edge.training.blanks import BlankTrainer
from tests.conftest import BACKENDS, COLOURS, TINY, edge_main, export, open_on

MODELS = [f"blank_{kind}" for kind in ("hierarchical", "multimodal", "adaptive", "fusion")]
SENTENCE = "The _____ box moves."


def write_lsmdc(file, names):
    times = "00.00.01.000\t00.00.02.000\t00.00.01.000\t00.00.02.000"
    rows = ((name, SENTENCE, list(COLOURS)[int(name) % 4]) for name in names)
    rows = [*rows, *((name, "It sits _____ the floor.", "on") for name in names)]
    file.write_text("".join(f'{n}\t{times}\t"Whole.\t{blanked}\t{word}\r\n' for n, blanked, word in rows))
    return file


@pytest.fixture(scope="module")
def blank_bundle(backbone, clips, tmp_path_factory):
    folder, saved = tmp_path_factory.mktemp("lsmdc"), tmp_path_factory.mktemp("blank")
    for clip in clips.rglob("*.mp4"):
        (folder / clip.name).symlink_to(clip)
    write_lsmdc(folder / "LSMDC16_annos_training_FIB.csv", range(120))
    options = [f"--set={setting}" for setting in (f"backbone={backbone}", "frames=2", "max_words=8")]
    options += ["--epochs", 12, "--batch-size", 16, "--learning-rate", 0.02, *TINY]
    assert edge_main("train", "--model", "blank_fusion", "--data", folder, *options, "--out", saved) == 0
    return export(saved, tmp_path_factory.mktemp("int8"), "--int8", model="blank_fusion")


@pytest.fixture(params=[case for case in BACKENDS if "float" not in str(case)], ids="-".join)
def filler(request, blank_bundle):
    with open_on(request, blank_bundle) as pipeline:
        yield pipeline


def test_each_blank_is_filled_as_it_is_alone(filler, videos):
    together = filler.fill(videos[:7], SENTENCE)
    assert [found.text for found in together] == [*COLOURS, *COLOURS][:7]
    colour, plain = filler.fill(videos[1], [SENTENCE, "it sits __ the floor"])
    assert (colour.text, plain.text) == ("green", "on") and 0 <= plain.video_share <= 1
    assert colour.video_share == pytest.approx(together[1].video_share, abs=0.01)
    assert colour.focus.weights.sum() == pytest.approx(1, abs=0.01) and colour.focus.boxes is None


def test_a_bad_sentence_fails_alone(cli, blank_bundle, videos):
    asked = ["No blank.", "The ___ ___ box.", "a " * 8 + "_", SENTENCE]
    result = cli("run", blank_bundle, videos[0], "--json", *(f"--question={text}" for text in asked))
    assert result.status == 1 and result.lines[3].keys() >= {"output", "video_share"}
    for line, cause in zip(result.lines, ["no blanks", "2 blanks", "limit of 8"], strict=False):
        assert cause in line["error"]
    assert cli("run", blank_bundle, videos[0], "-q", SENTENCE).out.startswith("red\tvideo ")


def test_eval_bench_and_build(cli, blank_bundle, videos, tmp_path):
    (tmp_path / "rows.csv").write_text(f"video,question,answer\n{videos[0]},{SENTENCE},Red\n")
    assert cli("eval", blank_bundle, "--data", tmp_path).out == "accuracy 100.00 on 1 blanks\n"
    options = ["--backend", "cpu", "--seconds", 0.03, "--batch-size", 2, "--peer", "torch-eager", "--json"]
    assert len(cli("bench", blank_bundle, "--data", tmp_path / "rows.csv", *options).lines[0]["rows"]) == 4
    pytest.importorskip("tensorrt_rtx", minversion="1.7")
    assert cli("build", blank_bundle, "--max-batch", 1).status == 0


@pytest.mark.parametrize("name", MODELS)
def test_each_model_learns_from_the_frames_and_ignores_padding(name, tmp_path):
    for number in range(40):
        values = 5 * np.eye(4, 12)[number % 4] + np.random.default_rng(number).normal(size=(3, 12))
        np.save(tmp_path / f"{number}.npy", values)
    cls, data = model_class(name), write_lsmdc(tmp_path / "blanks.csv", range(40))
    trainer = BlankTrainer([data], replace(cls.defaults, width=32, frames=3), tmp_path / "out")
    model = trainer.new_model(cls, 0)
    assert trainer.fit(model, trainer.schedule().changed(20, 16, 0.02, 0))["held_out"]["accuracy"] == 100
    stage = model.stages()["answer"]
    tokens, *rest = stage.example(2).values()
    whole, short = (stage.module(part, *rest) for part in (tokens, tokens[:, : (tokens[0] > 0).sum()]))
    assert len(whole) == len(stage.outputs)
    assert all(torch.allclose(a, b, atol=1e-4) for a, b in zip(whole, short, strict=True))


@torch.no_grad()
def test_each_side_is_read_toward_the_blank():
    reader, tokens = Reader(9, 16).eval(), torch.tensor([[3, 4, 2, 5, 6], [7, 4, 2, 5, 6], [3, 4, 2, 5, 8]])
    same, other_start, other_end = reader(tokens).words[:, 2].view(3, 2, 8)
    assert torch.isclose(same, other_start).all(1).tolist() == [False, True]
    assert torch.isclose(same, other_end).all(1).tolist() == [True, False]


def test_blanks_are_made_from_captions_the_same_way_each_time(clips):
    made = read_blanks(clips, "test", Clips(96, 2))
    assert made == read_blanks(clips, "test", Clips(96, 2)) and len(made) == 24
    assert made[0].question.replace("_____", made[0].answers[0]) == "A red box."
    assert not {"a", "the"} & {example.answers[0] for example in read_blanks(clips, "train", Clips(96, 2))}


def test_a_short_row_of_lsmdc_is_named(tmp_path):
    with write_lsmdc(tmp_path / "a.csv", [1]).open("a") as file:
        file.write("1\tcut short\n")
    with pytest.raises(edge.EdgeError, match="line 3: 2 cells"):
        read_blanks(tmp_path / "a.csv", "train", Clips(96, 2))
