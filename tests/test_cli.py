"""`edge run`, `eval`, `bench` and `models`."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.conftest import needs_torch

COLOUR = "What colour is it?"


def test_one_question_prints_the_answer_alone(cli, bundle, photos):
    result = cli("run", bundle, photos[1], "--question", COLOUR, "--backend", "cpu")
    assert (result.status, result.out) == (0, "green\n") and "cpu backend, int8" in result.err


@pytest.mark.parametrize("feed", ["host", "dali"])
@needs_torch
def test_json_lines_keep_their_order_around_a_failure(cli, bundle, photos, feed):
    if feed == "dali":
        pytest.importorskip("nvidia.dali")
    inputs = [str(photos[0]), "absent.jpg", str(photos[2])]
    result = cli(
        "run", bundle, *inputs, "-q", COLOUR, "-q", "Is it red?", "--json", "--batch-size", 2, "--feed", feed
    )
    assert result.status == 1
    assert [line["input"] for line in result.lines] == [name for name in inputs for _ in range(2)]
    assert [line.get("output") for line in result.lines] == ["red", "yes", None, None, "blue", "no"]
    assert (
        result.lines[0].keys() == {"input", "question", "output", "score"}
        and "No such" in result.lines[2]["error"]
    )


@needs_torch
def test_a_folder_and_a_manifest(cli, bundle, data):
    assert len(cli("run", bundle, data / "test", "-q", COLOUR).out.splitlines()) == 40
    lines = cli("run", bundle, "--manifest", data / "test.csv", "--json").lines
    assert len(lines) == 80 and (lines[3]["input"], lines[3]["output"]) == ("test/161.jpg", "no")


def test_an_incomplete_manifest_row_fails_alone(cli, bundle, photos, tmp_path):
    rows = [{"image": str(photos[0])}, {"question": COLOUR}, {"image": str(photos[1]), "question": COLOUR}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = cli("run", bundle, "--manifest", tmp_path / "rows.jsonl", "--json")
    assert result.status == 1 and [line.get("output") for line in result.lines] == [None, None, "green"]
    assert "line 2 names no image" in result.lines[1]["error"]


def test_a_manifest_that_breaks_late_keeps_the_results_before(cli, bundle, photos, tmp_path):
    rows = [json.dumps({"image": str(photos[row // 400]), "question": COLOUR}) for row in range(1201)]
    (tmp_path / "rows.jsonl").write_text("\n".join([*rows, "{"]))
    result = cli("run", bundle, "--manifest", tmp_path / "rows.jsonl", "--json")
    assert (result.status, len(result.lines)) == (1, 1201) and "line 1202" in result.err


def test_a_file_name_cannot_break_a_line_or_steer_the_terminal(cli, bundle, photos, tmp_path):
    shutil.copy(photos[0], tmp_path / "a\n\x1b[2J\udcff.jpg")
    assert (
        cli("run", bundle, tmp_path, "-q", COLOUR).out
        == f"{tmp_path}/a\\n\\x1b[2J\\udcff.jpg\t{COLOUR}\tred\n"
    )


def test_a_run_that_cannot_start_exits_with_2(cli, bundle, photos, tmp_path):
    (tmp_path / "rows.csv").write_text("image\na.jpg")
    for arguments, cause in [
        ((bundle, photos[0]), "--question"),
        ((bundle, "-q", COLOUR), "name some images"),
        ((bundle, tmp_path, "-q", COLOUR), "no images"),
        ((bundle, "--manifest", tmp_path / "rows.csv"), "no question"),
        ((tmp_path, photos[0], "-q", COLOUR), "not a bundle"),
    ]:
        result = cli("run", *arguments)
        assert (result.status, result.out) == (2, "") and cause in result.err


@needs_torch
def test_eval_gives_accuracy_and_shows_that_the_images_matter(cli, bundle, data):
    (summary,) = cli("eval", bundle, "--data", data, "--json").lines
    assert (
        summary["accuracy"] > 95
        and summary["questions"] == 80
        and summary["by_type"].keys() == {"other", "yes/no"}
    )
    assert cli("eval", bundle, "--data", data, "--json", "--shuffle-images").lines[0]["accuracy"] < 65


def test_eval_scores_a_results_file(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("question_id,answer\n1,cat\n2,2\n3,no\n4,red")
    (tmp_path / "results.json").write_text(
        '[{"question_id": 2, "answer": "two"}, {"question_id": 1, "answer": "dog"}]'
    )
    result = cli("eval", "--results", tmp_path / "results.json", "--data", tmp_path / "rows.csv", "--json")
    assert (result.status, result.lines[0]["accuracy"], result.lines[0]["failed"]) == (1, 25, 2)


@needs_torch
def test_bench_times_every_system_in_both_scopes(cli, bundle):
    peers = ["--peer", "torch-eager", "--peer", "onnxruntime-fp32"]
    (result,) = cli(
        "bench",
        bundle,
        "--backend",
        "cpu",
        "--seconds",
        0.03,
        "--batch-size",
        1,
        "--batch-size",
        8,
        *peers,
        "--json",
    ).lines
    found = {(row["system"], row["scope"], row["batch"]) for row in result["rows"]}
    assert found == {
        (s, scope, b) for s in ("edge", *peers[1::2]) for scope in ("model", "end-to-end") for b in (1, 8)
    }
    assert all(row["items_per_s"] > 0 and row["p99_ms"] >= row["p50_ms"] > 0 for row in result["rows"])


@needs_torch
def test_models_lists_settings(cli):
    assert "vqa_relation" in (out := cli("models").out) and "top_regions=6" in out


def test_the_version_is_the_changelogs_latest(cli):
    latest = re.search(r"## (\S+)", (Path(__file__).parents[1] / "CHANGELOG.md").read_text())[1]
    assert cli("--version").out == f"edge {latest}\n"
