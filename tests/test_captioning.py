"""`video_deliberation`, from training to captions, on every backend."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import edge
from edge.models.checkpoint import load_checkpoint
from edge.runtime import read_video
from edge.runtime.backends import graphs
from tests.conftest import BACKENDS, CAPTIONS, export, open_on

TEXTS = list(CAPTIONS.values())


@pytest.fixture(params=BACKENDS, ids="-".join)
def captioner(request):
    with open_on(request, request.getfixturevalue(f"caption_{request.param[1]}")) as pipeline:
        yield pipeline


def test_each_row_is_right_and_equals_its_solo_run(captioner, videos):
    solo = [captioner.caption(video) for video in videos[:7]]
    assert [caption.text for caption in solo] == (TEXTS * 2)[:7]
    for count in (6, 3, 0, 7):
        found = captioner.caption(videos[:count])
        assert [c.text for c in found] == [c.text for c in solo[:count]]
        assert [c.score for c in found] == pytest.approx([c.score for c in solo[:count]], abs=0.01)


def test_a_bad_clip_fails_alone_among_threads(captioner, videos):
    inputs = [videos[0], b"junk", read_video(videos[1]), None, videos[2].read_bytes()]
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(captioner.caption, [inputs] * 4):
            assert [caption.text for caption in found] == [TEXTS[0], "", TEXTS[1], "", TEXTS[2]]
    with pytest.raises(edge.InputError, match=r"absent\.mp4: cannot read the video"):
        captioner.caption("absent.mp4")


def test_steps_replay_with_no_copy_to_or_from_the_host(caption_bundle, videos, driver):
    with edge.load(caption_bundle, backend="tensorrt", feed="host", kernels=False) as captioner:
        captioner.caption(videos[:4])
        driver.calls.clear()
        assert captioner.caption(videos[:4])[1].text == TEXTS[1]
    # Seven words and the end: the flags and four results are read after steps 4 and 8. The pixels and the
    # first tokens go up.
    assert driver.calls.count("cuMemcpyDtoHAsync") == 10 and driver.calls.count("cuMemcpyHtoDAsync") == 2
    assert driver.calls.count("cuGraphLaunch") == 2 + 8 and "cuGraphInstantiate" not in driver.calls
    assert not driver.live


def test_the_attention_kernel_gives_the_same_captions(caption_bundle, videos, driver, monkeypatch):
    monkeypatch.setattr(graphs, "time_graphs", lambda gpu, forms: [2.0, 1.0])
    with edge.load(caption_bundle, backend="tensorrt", feed="host", batch_size=4) as captioner:
        found = captioner.caption(videos[:4])
        assert [race.batch for race in captioner.backend.races if race.stage == "step"] == [1, 2, 4]
    with edge.load(caption_bundle, backend="cpu") as captioner:
        for ours, expected in zip(found, captioner.caption(videos[:4]), strict=True):
            assert (ours.text, ours.score) == (expected.text, pytest.approx(expected.score, abs=0.01))


def test_tensorrt_builds_every_graph(cli, caption_bundle):
    pytest.importorskip("tensorrt_rtx", minversion="1.7")
    result = cli("build", caption_bundle, "--max-batch", 2)
    assert result.status == 0 and len(list((caption_bundle / "engines").glob("step*.engine"))) > 2


def test_training_stores_a_calibration_that_outlasts_a_change_of_beams(caption_checkpoint):
    saved = load_checkpoint(caption_checkpoint, changes={"beams": "1"})
    assert saved.training["held_out"]["bleu4"] > 0.95
    assert all(precision.check.holds(1.0) for precision in saved.quant_config.targets.values())
    assert load_checkpoint(caption_checkpoint, changes={"threshold": "-1"}).quant_config is None
    with pytest.raises(edge.EdgeError, match="do not fit"):
        load_checkpoint(caption_checkpoint, changes={"deliberate": "false"})


def test_run_takes_a_file_a_folder_and_a_manifest(cli, caption_bundle, clips, videos):
    assert cli("run", caption_bundle, videos[3]).out == f"{TEXTS[3]}\n"
    assert cli("run", caption_bundle, clips / "test").out.splitlines()[2] == f"{videos[2]}\t{TEXTS[2]}"
    result = cli("run", caption_bundle, "absent.mp4", "--manifest", clips / "test.csv", "--json")
    assert result.status == 1 and result.lines[0].keys() == {"input", "error"} and len(result.lines) == 25
    assert result.lines[1] == {
        "input": "test/120.mp4",
        "output": TEXTS[0],
        "score": pytest.approx(0.8, abs=0.2),
    }
    result = cli("run", caption_bundle, videos[0], "-q", "Why?")
    assert result.status == 2 and "takes no question" in result.err


def test_eval_gives_the_caption_metrics(cli, caption_bundle, clips):
    (summary,) = cli("eval", caption_bundle, "--data", clips, "--json").lines
    assert summary["bleu4"] == summary["rouge_l"] == pytest.approx(1) and summary["captions"] == 12
    (shuffled,) = cli("eval", caption_bundle, "--data", clips, "--json", "--shuffle-images").lines
    assert shuffled["cider"] < summary["cider"] / 2


def test_bench_times_clips(cli, caption_bundle, clips):
    options = ["--backend", "cpu", "--seconds", 0.03, "--batch-size", 2, "--peer", "torch-eager", "--json"]
    (result,) = cli("bench", caption_bundle, "--data", clips / "test", *options).lines
    assert [row["system"] for row in result["rows"]] == ["edge", "torch-eager"] * 2


def test_the_pytorch_peer_writes_the_same_captions(caption_checkpoint, caption_float_bundle, videos):
    from edge.bench.torch_peers import torch_steps
    from edge.bench.workload import Workload

    with edge.load(caption_float_bundle, backend="cpu") as ours:
        work = Workload(
            [(str(video), "") for video in videos], np.stack([*map(ours.feed.media.read, videos[:4])])
        )
        steps = torch_steps("torch-eager", load_checkpoint(caption_checkpoint).model, ours, work)
        assert [caption.text for (caption,) in steps["model"]()] == TEXTS


def test_a_baseline_learns_from_precomputed_features(cli, tmp_path, videos):
    random, keys = np.random.default_rng(0), [f"video{index}" for index in range(48)]
    (tmp_path / "features").mkdir()
    for index, key in enumerate(keys):
        values = 50 * np.eye(4, 24)[index % 4] + random.normal(size=(5 + index % 7, 24))
        np.save(tmp_path / "features" / key, values)
    splits = ["train"] * 36 + ["validate"] * 4 + ["test"] * 8
    document = {
        "videos": [{"video_id": key, "split": split} for key, split in zip(keys, splits, strict=True)],
        "sentences": [{"video_id": key, "caption": TEXTS[index % 4]} for index, key in enumerate(keys)],
    }
    (tmp_path / "videodatainfo.json").write_text(json.dumps(document))
    settings = ["width=32", "deliberate=false", "attention=implicit", "beams=1"]
    command = ["train", "--model", "video_deliberation", "--data", tmp_path, "--out", tmp_path / "saved"]
    options = ["--epochs", 25, "--batch-size", 12, "--learning-rate", 0.02, *(f"--set={s}" for s in settings)]
    assert cli(*command, *options).status == 0
    refused = cli("export", "--model", "video_deliberation", "--checkpoint", tmp_path / "saved", "--int8")
    assert refused.status == 2 and "no convolutions" in refused.err
    bundle = export(tmp_path / "saved", tmp_path / "bundle", "--target", "cpu", model="video_deliberation")
    assert cli("eval", bundle, "--data", tmp_path, "--json").lines[0]["bleu4"] == pytest.approx(1)
    assert "not a whole .npy file" in cli("run", bundle, videos[0]).err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("attention=sparse", "choose from dense"),
        ("beams=0", "from 1 to 16"),
        ("deliberate=maybe", "such as True"),
    ],
)
def test_a_bad_setting_is_refused(cli, change, cause):
    result = cli("export", "--model", "video_deliberation", "--random-weights", "--set", change)
    assert result.status == 2 and cause in result.err
