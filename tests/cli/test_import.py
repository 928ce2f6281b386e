from pathlib import Path


def test_imported_files_never_run_and_nothing_is_created_before_the_answer(batchmap, clips, tmp_path):
    old, new = clips.add(3), clips.add(1)
    rows = ["Processed at;File name", *(f"2026-01-01;{Path(key).name}" for key in old)]
    Path("done.csv").write_text("\r\n".join(rows), encoding="utf-16")
    assert "not a whole URI" in batchmap("import", "clips", "done.csv", "--yes", code=1)

    command = ("import", "clips", "done.csv", "--prefix", clips.folder)
    assert "There is no ledger at" in batchmap(*command, "--dry-run")
    assert "Would mark 3 files of clips as done" in batchmap(*command, input="n\n", code=1)
    assert not (tmp_path / "ledger.db").exists()
    assert "Marked 3 files" in batchmap(*command, input="y\n")
    assert batchmap(*command, "--json")["already_done"] == 3

    assert clips.pipeline().run().ok
    assert list(clips.handled()) == new
    Path(old[0]).write_text("changed")
    assert clips.pipeline().run().ok
    assert list(clips.handled()) == [*new, old[0]]


def test_a_misspelt_pipeline_is_pointed_out(batchmap, books):
    books.see([], pattern="gs://b/**")
    said = batchmap("import", "clip", "-", "--dry-run", input="gs://b/a\n")
    assert "No pipeline named 'clip' has run" in said
    assert "These have: clips." in said


def test_the_output_of_find_takes_a_prefix(batchmap, books):
    books.see([], pattern="gs://b/**")
    batchmap("import", "clips", "-", "--prefix", "gs://b/", "--yes", input="./x/a.mp4\n")
    assert [item.key for item in books.ledger.export("clips")] == ["gs://b/x/a.mp4"]


def test_a_local_prefix_gives_the_keys_that_a_listing_finds(batchmap, clips):
    old, new = clips.add(2), clips.add(1)
    first, second = (Path(key).name for key in old)
    names = f"../{clips.folder.name}/{first}\n.//{second}\n"
    batchmap("import", "clips", "-", "--prefix", f"{clips.folder}/.", "--yes", input=names)
    assert clips.pipeline().run().ok
    assert list(clips.handled()) == new


def test_whole_local_paths_give_the_keys_that_a_listing_finds(batchmap, clips):
    old, new = clips.add(2), clips.add(1)
    first, second = (Path(key).name for key in old)
    batchmap("import", "clips", "-", "--yes", input=f"{clips.folder}//{first}\n{clips.folder}/./{second}\n")
    assert clips.pipeline().run().ok
    assert list(clips.handled()) == new
