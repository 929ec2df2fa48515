"""Caption files in each layout, and the metrics."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge import EdgeError
from edge.datasets.captions import read_captions, read_official_validation
from edge.metrics.captions import caption_scores, cider_of_each, tokenize
from edge.models.vocabulary import caption_vocabulary
from edge.runtime.media import Clips, FrameFeatures
from edge.tasks import TASKS

EXPECTED = [("-a_1_5", ("A cat, asleep.", "a café")), ("b_c_0_9", ("A dog",))]
MSVD_TEXT = "# Descriptions\n\n-a_1_5 A cat, asleep.\nb_c_0_9\tA dog\n-a_1_5 a café\n"
MSVD_TABLE = (
    "VideoID,Start,End,WorkerID,Source,AnnotationTime,Language,Description\r\r\n"
    '-a,1,5,7,clean,9,English,"A cat, asleep."\r\r\n-a,1,5,7,clean,9,German,Eine Katze\r\r\n'
    "b_c,0.0,9,7,clean,9,English,A dog\r\r\nb_c,0,9,7,clean,9,English,\r\r\n-a,1,5,7,clean,9,English,a café"
)
ROWS = 'Video;Caption\nclips/-a_1_5.avi;A cat, asleep.\nclips\\b_c_0_9.avi;A dog\nclips/-a_1_5.avi;"a café"'


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "clips").mkdir()
    for key, _ in EXPECTED:
        (tmp_path / "clips" / f"{key}.avi").touch()
    return tmp_path


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
@pytest.mark.parametrize(
    ("name", "text"),
    [("all.txt", MSVD_TEXT), ("corpus.csv", MSVD_TABLE), ("rows.csv", ROWS), ("rows.txt", ROWS)],
)
def test_each_layout_gives_the_same_examples(folder, name, text, saved):
    (folder / name).write_bytes(saved(text).encode())
    found = [(e.source, e.answers) for e in read_captions(folder, "train", Clips(96, 2))]
    assert found == [(folder / "clips" / f"{key}.avi", texts) for key, texts in EXPECTED]


def test_msrvtt_keeps_its_splits(tmp_path):
    for name, splits in (("train_val", ["train", "validate"]), ("test", ["test"])):
        videos = [{"video_id": split, "split": split} for split in splits]
        sentences = [{"video_id": split, "caption": f"a {split}"} for split in splits]
        (tmp_path / f"{name}_videodatainfo.json").write_text(
            json.dumps({"videos": videos, "sentences": sentences})
        )
        for split in splits:
            (tmp_path / f"{split}.mp4").touch()
            (tmp_path / f"{split}.npy").touch()
    found = [
        read_captions(tmp_path, split, Clips(96, 2))[0].source.name for split in ("train", "val", "test")
    ]
    assert found == ["train.mp4", "validate.mp4", "test.mp4"]
    assert read_official_validation(tmp_path, FrameFeatures(1, 1))[0].source.name == "validate.npy"
    with pytest.raises(EdgeError, match="no captioned videos in the split train"):
        read_captions(tmp_path / "test_videodatainfo.json", "train", Clips(96, 2))


def test_videos_that_are_missing_or_ambiguous_are_named(folder):
    (folder / "a.txt").write_text("gone_1_2 A cat\n")
    with pytest.raises(EdgeError, match="none of the videos, such as gone_1_2"):
        read_captions(folder, "train", Clips(96, 2))
    (folder / "a.txt").write_text(f"gone_1_2 A cat\n{MSVD_TEXT}")
    assert read_captions(folder, "train", Clips(96, 2))[0].source == folder / "clips/gone_1_2.avi"
    (folder / "b_c_0_9.mp4").touch()
    with pytest.raises(EdgeError, match="b_c_0_9 could be"):
        read_captions(folder, "train", Clips(96, 2))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("A man's dog doesn't run, it's old.", "a man 's dog does n't run it 's old"),
        (
            'The boys\u2019 "twin-hulled" boat (red) - cannot sink!',
            "the boys twin-hulled boat -lrb- red -rrb- can not sink",
        ),
        (
            "Mr. Lee paid $1,000.50 at 3:30 in the U.S. for b&w",
            "mr. lee paid $ 1,000.50 at 3:30 in the u.s. for b&w",
        ),
    ],
)
def test_tokens_follow_the_treebank_and_stay_as_they_are(text, words):
    assert tokenize(text) == tokenize(words) == tuple(words.split())


def test_metrics_of_a_case_worked_by_hand():
    scores = caption_scores(["a b b", "x"], [["a b c d"], ["y", "y z"]])
    assert scores["bleu1"] == pytest.approx(2 / 4 * math.exp(1 - 5 / 4))
    assert scores["bleu2"] == pytest.approx(math.sqrt(2 / 4 * 1 / 2) * math.exp(1 - 5 / 4))
    assert scores["rouge_l"] == pytest.approx(2.44 * (2 / 3) * (1 / 2) / (1 / 2 + 1.44 * 2 / 3) / 2)
    cosines = 2 / math.sqrt(5 * 4) + 1 / math.sqrt(2 * 3)
    assert scores["cider"] == pytest.approx(10 * cosines / 4 * math.exp(-1 / 72) / 2)


SENTENCES = st.lists(st.sampled_from("abcdefg"), max_size=7).map(" ".join)


@given(st.lists(st.tuples(SENTENCES, st.lists(SENTENCES, min_size=1, max_size=3)), min_size=1, max_size=5))
def test_metrics_are_bounded_and_ignore_order(pairs):
    scores = caption_scores(*zip(*pairs, strict=True))
    assert scores == pytest.approx(caption_scores(*zip(*pairs[::-1], strict=True)))
    assert all(0 <= value <= (10 if name == "cider" else 1) + 1e-9 for name, value in scores.items())
    assert len(cider_of_each(*zip(*pairs, strict=True))) == len(pairs)


def test_eval_scores_a_coco_results_file(cli, tmp_path):
    texts = {1: "A cat sat on the mat.", 2: "Two dogs run on grass", 3: "left out"}
    notes = [{"image_id": key, "caption": text} for key, text in texts.items()]
    (tmp_path / "captions.json").write_text(json.dumps({"annotations": notes}))

    def score(*results):
        (tmp_path / "results.json").write_text(json.dumps(results))
        return cli(
            "eval", "--results", tmp_path / "results.json", "--data", tmp_path / "captions.json", "--json"
        )

    result = score({"image_id": 1, "caption": "a cat sat on the mat"}, notes[1])
    assert [result.lines[0][key] for key in ("bleu4", "rouge_l", "cider")] == pytest.approx([1, 1, 10])
    assert "2 of 3 inputs" in result.err
    assert "2 captions for 1" in score(notes[0], notes[0]).err
    assert "no references" in score({"image_id": 9, "caption": "a"}).err
    assert "is not a list" in score().err


def test_words_are_compared_up_to_the_first_difference():
    unchanged = TASKS["caption"].unchanged
    assert unchanged("a b", "a b") == [True] * 3
    assert unchanged("a c d", "a b d") == unchanged("a", "a b") == [True, False]
    assert unchanged(None, "a") == [False]


def test_a_vocabulary_writes_back_what_it_read():
    captions = ["A twin-hulled boat isn't <end> fast.", "一只猫 is here"]
    tokenizer = caption_vocabulary(captions).tokenizer
    written = [tokenizer.decode(tokenizer.encode(text).ids) for text in captions]
    assert written == ["a twin-hulled boat isn't end fast", "一只猫 is here"]
