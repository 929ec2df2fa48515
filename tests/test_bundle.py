"""Opening and replacing bundles."""

import errno
import json
import shutil

import pytest

import edge
from edge.runtime import folders
from edge.runtime.bundle import Bundle, check_destination, write_manifest


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def rewrite(folder, extra):
    manifest = Bundle(folder).manifest
    files = {name: data for name, data in contents(folder).items() if name.startswith(("cpu/", "gpu/"))}
    with folders.replacing_folder(folder, check_destination(folder)) as draft:
        for name, data in (files | extra | {"report.html": b"new report"}).items():
            draft.write(name, data)
        write_manifest(draft, manifest)


def edit_manifest(folder, change):
    document = json.loads((folder / "manifest.json").read_text())
    change(document)
    (folder / "manifest.json").write_text(json.dumps(document))


@pytest.mark.parametrize("name", ["cpu/encode.onnx", "cpu/probe.npz", "tokenizer.json", "labels.json"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "missing"])
def test_a_damaged_file_is_named(bundle_copy, name, damage):
    data = (bundle_copy / name).read_bytes()
    (bundle_copy / name).unlink()
    if damage != "missing":
        (bundle_copy / name).write_bytes(data[:-1] + (bytes([data[-1] ^ 1]) if damage == "flipped" else b""))
    with pytest.raises(edge.EdgeError, match=f"damaged: {name}"):
        edge.load(bundle_copy, backend="cpu")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.update(format_version=99), "format 99.*upgrade"),
        (lambda m: m.update(task="segment"), "segment.*upgrade"),
        (lambda m: m.pop("variants"), "manifest.json is unreadable"),
        (lambda m: m["preprocessing"].clear(), "manifest.json is unreadable"),
        (lambda m: m["files"].update({"../secret": m["files"]["labels.json"]}), "secret is outside"),
        (lambda m: m["files"].update({"/etc/secret": m["files"]["labels.json"]}), "secret is outside"),
        (lambda m: m["variants"]["cpu"]["stages"]["read"].update(file="../read.onnx"), r"\.\./read\.onnx"),
    ],
)
def test_a_bad_manifest_is_refused(bundle_copy, change, cause):
    edit_manifest(bundle_copy, change)
    with pytest.raises(edge.EdgeError, match=cause):
        edge.load(bundle_copy)


def test_the_torch_folder_may_be_left_out(bundle_copy, photos):
    shutil.rmtree(bundle_copy / "torch")
    with edge.load(bundle_copy, backend="cpu") as vqa:
        assert vqa.answer(photos[0], "What colour is it?").text == "red"


@pytest.mark.parametrize("atomic", [True, False])
def test_replacing_keeps_the_users_files_and_drops_its_own(bundle_copy, monkeypatch, atomic):
    if not atomic:
        monkeypatch.setattr(folders, "_RENAME_EXCHANGE", 1 << 20)  # A flag that no file system knows.
    (bundle_copy / "torch/notes.txt").write_text("mine")
    rewrite(bundle_copy, {})
    found = contents(bundle_copy)
    assert found["torch/notes.txt"] == b"mine" and found["report.html"] == b"new report"
    assert "torch/weights.safetensors" not in found and list(bundle_copy.parent.iterdir()) == [bundle_copy]


def test_a_users_file_is_never_written_over(bundle_copy):
    (bundle_copy / "notes.txt").write_text("mine")
    with pytest.raises(edge.EdgeError, match="not written by edge"):
        rewrite(bundle_copy, {"notes.txt": b"ours"})
    assert (bundle_copy / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, "No space"), edge.EdgeError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_write_that_stops_midway_leaves_the_earlier_bundle(bundle_copy, monkeypatch, failure, raised):
    before, synced = contents(bundle_copy), []

    def fsync(descriptor):
        synced.append(descriptor)
        assert contents(bundle_copy) == before  # So a kill at this moment would lose nothing either.
        if len(synced) == 4:
            raise failure

    monkeypatch.setattr(folders.os, "fsync", fsync)
    with pytest.raises(raised):
        rewrite(bundle_copy, {})
    assert contents(bundle_copy) == before and list(bundle_copy.parent.iterdir()) == [bundle_copy]


def test_the_id_changes_with_the_contents(bundle_copy):
    rewrite(bundle_copy, {})
    first = Bundle(bundle_copy).id
    rewrite(bundle_copy, {})
    assert Bundle(bundle_copy).id == first
    rewrite(bundle_copy, {"labels.json": b"[]"})
    assert Bundle(bundle_copy).id != first


def test_a_killed_writers_draft_is_cleared_and_a_live_ones_is_not(tmp_path):
    (abandoned := tmp_path / ".out.0123abcd.partial").mkdir()
    with folders.replacing_folder(tmp_path / "out", ["a"]) as live:
        live.write("a", b"second")
        folders.write_folder(tmp_path / "out", {"a": b"first"}, ["a"])
        (tmp_path / "out/notes").write_bytes(b"added meanwhile")
    assert not abandoned.exists() and contents(tmp_path) == {
        "out/a": b"second",
        "out/notes": b"added meanwhile",
    }
