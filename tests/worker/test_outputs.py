import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import pytest

from batchmap import Files, InTask, Ledger, Pipeline, Results
from batchmap.errors import ConfigError
from batchmap.model import Fate, Item, Verdict
from batchmap.protocol.staging import Manifest, Staging
from batchmap.sources.spec import SourceSpec
from batchmap.storage import storage_for
from batchmap.storage.local import LocalStorage
from batchmap.worker.addresses import Output
from batchmap.worker.work import work_through

SOURCE = SourceSpec(shape="gs://in/up/**/*.{mp4,mov}")
_tokens = count()


class Place:
    """An output folder on a disk or in a fake's bucket."""

    def __init__(self, tmp_path, fake=None, scheme=None):
        self.tmp_path, self.fake = tmp_path, fake
        self.root = f"{scheme}://out/" if fake else f"{tmp_path}/out/"
        if fake:
            fake.create_bucket("out")

    def put(self, name, text):
        if self.fake:
            self.fake.put(self.root + name, text)
        else:
            Path(self.root, name).parent.mkdir(parents=True, exist_ok=True)
            Path(self.root, name).write_text(text)

    def files(self):
        if self.fake:
            found = {uri: self.fake.read(uri) for uri in self.fake.names(self.root)}
        else:
            found = {str(path): path.read_bytes() for path in Path(self.root).rglob("*") if path.is_file()}
        return {
            uri.removeprefix(self.root): data.decode()
            for uri, data in found.items()
            if ".batchmap-" not in uri
        }

    def work(self, template, handler, *names, version="1", pipeline="clips", source=SOURCE):
        items = [name if isinstance(name, Item) else Item(f"gs://in/up/{name}", version, 1) for name in names]
        staging = Staging(LocalStorage(), f"{self.tmp_path}/staging/{next(_tokens)}")
        work_through(
            staging, Manifest(pipeline, items, source=source), handler, output=Output(self.root + template)
        )
        receipts = staging.read_receipts(len(items))
        refused = Verdict(Fate.UNTOUCHED, receipts.startup_error)
        return [receipts.results.get(index, refused) for index in range(len(items))]


@pytest.fixture
def local(tmp_path):
    return Place(tmp_path)


@pytest.fixture(params=["gs", "s3"])
def bucket(request, tmp_path):
    return Place(tmp_path, request.getfixturevalue({"gs": "gcs", "s3": "aws"}[request.param]), request.param)


@pytest.fixture(params=["local", "gs", "s3"])
def place(request, tmp_path):
    if request.param == "local":
        return Place(tmp_path)
    return Place(tmp_path, request.getfixturevalue({"gs": "gcs", "s3": "aws"}[request.param]), request.param)


def write(item):
    item.out.write_text(f"{item.relpath}@{item.version}")


def writing(*names):
    def handle(item):
        assert list(item.out.iterdir()) == []
        for name in names:
            (item.out / name).parent.mkdir(parents=True, exist_ok=True)
            (item.out / name).write_text(f"{item.relpath}@{item.version}")

    return handle


def never(item):
    pytest.fail("The work should not have begun.")


def fates(verdicts):
    return [verdict.fate for verdict in verdicts]


def test_outputs_mirror_the_inputs_and_a_new_version_replaces_its_own(place):
    names = ["acme/intro.mp4", "zeta/intro.mp4", "動画 #1?{stem}.mp4"]
    verdicts = place.work("{reldir}/{stem}.webm", write, *names)
    assert [each.output for each in verdicts] == [place.root + name.replace("mp4", "webm") for name in names]
    place.work("{reldir}/{stem}.webm", write, names[0], version="2")
    assert place.files() == {
        "acme/intro.webm": "acme/intro.mp4@2",
        "zeta/intro.webm": "zeta/intro.mp4@1",
        "動画 #1?{stem}.webm": f"{names[2]}@1",
    }


def test_only_success_is_published(place):
    def fail(item):
        write(item)
        raise ValueError("half way")

    place.work("{name}", write, "a.mp4")
    assert fates(place.work("{name}", fail, "a.mp4", "b.mp4", version="2")) == [Fate.FAILED] * 2
    (unwritten,) = place.work("{name}", lambda item: None, "a.mp4", version="3")
    assert (unwritten.fate, "did not write its output" in unwritten.error) == (Fate.FAILED, True)
    assert "wrote no file" in place.work("{stem}/", writing(), "c.mp4")[0].error
    assert "End the output with /" in place.work("{name}", lambda item: item.out.mkdir(), "d.mp4")[0].error
    assert place.files() == {"a.mp4": "a.mp4@1"}


def test_an_output_that_is_still_open_is_not_published(local):
    with ExitStack() as left_open:
        (verdict,) = local.work(
            "{stem}", lambda item: left_open.enter_context(item.out.open("w")).write("x"), "a.mp4"
        )
    assert (verdict.fate, local.files()) == (Fate.FAILED, {})
    assert "still open" in verdict.error


def test_a_playlist_is_not_published_without_the_segments_beside_it(local):
    def segment(item):
        write(item)
        item.out.with_name("output0.ts").write_text("frames")

    (verdict,) = local.work("{stem}.m3u8", segment, "a.mp4")
    assert (verdict.fate, local.files()) == (Fate.FAILED, {})
    assert "'output0.ts'" in verdict.error


@pytest.mark.parametrize("second", ["zeta/a.mp4", "acme/a.mov"])
def test_a_second_input_with_the_same_address_fails_before_its_work(place, second):
    place.work("{stem}.webm", write, "acme/a.mp4")
    (verdict,) = place.work("{stem}.webm", never, second)
    assert verdict.fate is Fate.FAILED
    assert all(text in verdict.error for text in ("gs://in/up/acme/a.mp4", second, "{relpath}"))
    assert place.files() == {"a.webm": "acme/a.mp4@1"}


def test_another_pipeline_or_period_does_not_replace_an_output(local):
    local.work("{name}", write, "a.mp4")
    assert "in the pipeline 'clips'" in local.work("{name}", never, "a.mp4", pipeline="other")[0].error
    days = [Item("Account", "-", 0, scope) for scope in ("day 1", "day 2")]
    first, second = local.work("{relpath}.csv", write, *days, source=SourceSpec(once=False))
    assert first.output == f"{local.root}Account.csv"
    assert "{ds}" in second.error


@pytest.mark.parametrize("template", ["{stem}.txt", "{key_hash}.txt", "{stem}/"])
@pytest.mark.parametrize("scope", ["", "upload 2"])
def test_a_later_upload_does_not_replace_the_output_of_one_that_has_gone(local, template, scope):
    handler = writing("text") if template.endswith("/") else write
    first, later = Item("gs://in/up/a.mp4", "1", 1, scope), Item("gs://in/up/a.mp4", "2", 1, "upload 3")
    local.work(template, handler, first)
    (verdict,) = local.work(template, never, later)
    assert verdict.fate is Fate.FAILED
    assert "an earlier upload of that name" in verdict.error and "{idempotency_key}" in verdict.error
    assert list(local.files().values()) == ["a.mp4@1"]
    assert fates(local.work("{idempotency_key}", write, first, later)) == [Fate.DONE] * 2


def test_a_keys_hash_does_not_show_which_upload_an_unlabelled_output_is_from(local):
    (first,) = local.work("{key_hash}", write, "a.mp4")
    Path(first.output).write_text("mended")
    assert fates(local.work("{key_hash}", never, Item("gs://in/up/a.mp4", "2", 1, "upload 2"))) == [
        Fate.FAILED
    ]


@pytest.mark.parametrize(
    ("template", "names"),
    [
        ("{stem}.webm", ["x/a.mp4", "y/a.mp4", "z/a.mp4"]),
        ("{stem}/", ["x/a.mp4", "y/a.mp4", "z/a.mp4"]),
        ("{reldir}/{stem}/", ["a.mp4", "a/b.mp4"]),
    ],
)
def test_of_racing_jobs_at_most_one_publishes(place, template, names):
    together = threading.Barrier(len(names), timeout=30)

    def handle(item):
        (writing("0.ts", "1.ts") if template.endswith("/") else write)(item)
        together.wait()

    with ThreadPoolExecutor(len(names)) as pool:
        verdicts = list(pool.map(lambda name: place.work(template, handle, name)[0], names))
    done = {f"{name}@1" for name, each in zip(names, verdicts, strict=True) if each.fate is Fate.DONE}
    assert set(place.files().values()) == done
    # Nested folders can both give way, and then the first to run again has it.
    assert len(done) == 1 or (not done and len(names) == 2)
    assert all("is already the output of" in each.error for each in verdicts if each.fate is not Fate.DONE)


def test_someone_elses_file_stays_unless_the_name_proves_whose_it_is(place):
    place.put("a.webm", "precious")
    place.put("b/notes.txt", "precious")
    assert "batchmap did not write it" in place.work("{stem}.webm", never, "a.mp4")[0].error
    assert "b/notes.txt is already there" in place.work("{stem}/", never, "b.mp4")[0].error
    name = Item("gs://in/up/a.mp4", "1", 1).idempotency_key("clips")
    place.put(name, "from before outputs")
    place.work("{idempotency_key}", write, "a.mp4")
    assert place.files() == {"a.webm": "precious", "b/notes.txt": "precious", name: "a.mp4@1"}


def test_a_folder_is_replaced_with_no_stale_file_left(place):
    (verdict,) = place.work("{stem}/", writing("index.m3u8", "0.ts", "old/1.ts", "x", "y/z"), "a.mp4")
    assert verdict.output == f"{place.root}a/"
    place.put("a/added.txt", "by hand")
    place.work("{stem}/", writing("index.m3u8", "x/z", "y"), "a.mp4", version="2")
    assert place.files() == dict.fromkeys(["a/index.m3u8", "a/x/z", "a/y"], "a.mp4@2") | {
        "a/added.txt": "by hand"
    }


@pytest.mark.parametrize("names", [["a.mp4", "a/b.mp4"], ["a/b.mp4", "a.mp4"]])
def test_folders_do_not_nest(place, names):
    first, second = place.work("{reldir}/{stem}/", writing("0.ts"), *names)
    assert fates([first, second]) == [Fate.DONE, Fate.FAILED]
    assert all(f"gs://in/up/{name}" in second.error for name in names)
    assert list(place.files().values()) == [f"{names[0]}@1"]


def test_on_a_disk_one_output_cannot_be_anothers_folder(local):
    verdicts = local.work("{reldir}/{stem}", write, "a.mp4", "a/b.mp4", "c/d.mp4", "c.mp4")
    assert fates(verdicts) == [Fate.DONE, Fate.FAILED] * 2


@pytest.mark.parametrize(
    ("template", "name"),
    [("{relpath}", "../x.mp4"), ("{stem}/", "...mp4"), ("{reldir}/", "a.mp4"), ("{name}", "長" * 400)],
)
def test_a_name_that_allows_no_output_fails_alone(place, template, name):
    handler = writing("f") if template.endswith("/") else write
    bad, good = place.work(template, handler, name, "d/good.mp4")
    assert fates([bad, good]) == [Fate.FAILED, Fate.DONE]
    assert "Rename the file" in bad.error or "Its {reldir} is empty" in bad.error


def test_a_denied_upload_is_not_the_files_fault(bucket):
    bucket.fake.fail("upload", status=403)
    (verdict,) = bucket.work("{name}", write, "a.mp4")
    assert verdict.fate is Fate.BLOCKED
    assert f"Cannot write the output {bucket.root}a.mp4: permission denied" in verdict.error
    bucket.fake.deny("out")
    assert fates(bucket.work("{stem}/", never, "a.mp4")) == [Fate.BLOCKED]


def test_an_upload_whose_reply_was_lost_is_still_ours(bucket):
    bucket.fake.fail("upload", status=503, after=True)
    assert fates(bucket.work("{name}", write, "a.mp4")) == [Fate.DONE]


def test_a_large_upload_is_whole_typed_and_does_not_replace(bucket, tmp_path):
    (file := tmp_path / "large").write_bytes(data := os.urandom(17 << 20))
    uri, storage = f"{bucket.root}a.ts", storage_for(bucket.root)
    store = storage.outputs(bucket.root)
    assert store.put(uri, file, {"batchmap-owner": "one"}, replace=False)
    assert not store.put(uri, file, {"batchmap-owner": "two"}, replace=False)
    assert (bucket.fake.read(uri) == data, store.labels(uri)) == (True, {"batchmap-owner": "one"})
    if uri.startswith("gs://"):
        assert storage.client.bucket("out").get_blob("a.ts").content_type == "video/mp2t"
    else:
        assert storage.client.head_object(Bucket="out", Key="a.ts")["ContentType"] == "video/mp2t"


def test_an_output_that_the_source_would_select_is_refused(local):
    source = SourceSpec(shape=f"{local.root}**/*.mp4")
    item = Item(f"{local.root}a.mp4", "1", 1)
    local.put("a.mp4", "input")
    (local.tmp_path / "link").symlink_to(local.root)
    for template in ("small/{name}", "{stem}/", "../link/small/{name}"):
        (verdict,) = local.work(template, never, item, source=source)
        assert (verdict.fate, "exclude=" in verdict.error) == (Fate.UNTOUCHED, True)
    assert "its own input" in local.work("{name}", never, item, source=None)[0].error
    excluding = SourceSpec(shape=source.shape, exclude=("small/",))
    assert fates(local.work("small/{name}", write, item, source=excluding)) == [Fate.DONE]
    other = Item(f"{local.root}b.mov", "1", 1)
    assert fates(local.work("also/{name}", write, item, other, source=source)) == [
        Fate.BLOCKED,
        Fate.DONE,
    ]
    # Only the files themselves show this one.
    narrow = SourceSpec(shape=f"{local.root}{{*.mp4,**/*.ts}}")
    assert "exclude=" in local.work("{stem}/", writing("0.ts"), item, source=narrow)[0].error
    assert set(local.files()) == {"a.mp4", "small/a.mp4", "also/b.mov"}


def test_a_later_stage_lists_only_the_outputs(place):
    from batchmap import Files
    from batchmap.host import Host

    place.work("{stem}/", writing("0.ts"), "a.mp4")
    listed = [key for page in Files(f"{place.root}**").pages(Host(), {}) for key in page.versions]
    assert listed == [f"{place.root}a/0.ts"]


def test_a_manifest_with_no_source_serves_all_but_relative_names(local):
    assert fates(local.work("{name}", lambda item: item.out.touch(), "a.mp4", source=None)) == [Fate.DONE]
    (verdict,) = local.work("{relpath}", never, "a.mp4", source=None)
    assert (verdict.fate, "Upgrade batchmap" in verdict.error) == (Fate.UNTOUCHED, True)


@pytest.mark.parametrize(
    ("shape", "key", "relpath"),
    [
        ("gs://in/up/**/*.mp4", "gs://in/up/a/b.mp4", "a/b.mp4"),
        ("gs://in/up/clip-*.mp4", "gs://in/up/clip-1.mp4", "clip-1.mp4"),
        ("gs://in/up", "gs://in/up/a/b.mp4", "a/b.mp4"),
        ("gs://in/up/", "gs://in/up/a/b.mp4", "a/b.mp4"),
        ("gs://in/up/a.mp4", "gs://in/up/a.mp4", "a.mp4"),
        (
            "gs://in/logs/dt=<date>/web/*.json",
            "gs://in/logs/dt=2026-01-02/web/a.json",
            "dt=2026-01-02/web/a.json",
        ),
        ("gs://in/logs/<date>", "gs://in/logs/2026-01-02/a.json", "2026-01-02/a.json"),
        ("/in/\\[1\\]/*", "/in/[1]/a", "a"),
    ],
)
def test_relpath_starts_at_the_last_fixed_folder(shape, key, relpath):
    assert SourceSpec(shape=shape).relative(key) == relpath


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("gs://out/videos/", "no placeholder"),
        ("", "blank"),
        ("gs://out/{filename}", "cannot hold {filename}"),
        ("gs://out/{path}", "cannot hold {path}"),
        ("gs://out/{stem}-{customer}.webm", "cannot hold {customer}"),
        ("gs://{stem}/a", "one bucket"),
        ("https://out/{name}", "cannot go to"),
        ("gs:/out/{name}", "would be a local folder"),
        ("s3//out/{name}", "would be a local folder"),
        (Path("gs://out") / "{name}", "would be a local folder"),
        ("gs://out/{{ var.value.stage }}/{name}", "holds '{{ var.value.stage }}'"),
        ("$OUT/{name}", "holds '$OUT'"),
        ("gs://out/{reldir/{name}", "holds '{'"),
        ("{key}.webm", "must start with"),
        ("out/{stem}/../a", "'..'"),
    ],
)
def test_a_template_that_serves_no_file_is_refused(template, said):
    with pytest.raises(ConfigError) as raised:
        Output(template)
    assert said in str(raised.value)


def test_cloud_storage_refuses_an_upload_that_differs_from_its_checksum(gcs, tmp_path):
    place = Place(tmp_path, gcs, "gs")
    (file := tmp_path / "large").write_bytes(bytes(9 << 20))

    def spoil(operation):
        if operation == "upload" and gcs.count("upload") <= 1:  # The request that opens it.
            with file.open("r+b") as opened:
                opened.write(b"spoilt")

    gcs.on_request = spoil
    with pytest.raises(ConfigError, match="crc32c"):
        storage_for(place.root).outputs(place.root).put("gs://out/a", file, {}, replace=False)
    assert place.files() == {}


@pytest.mark.parametrize("platform", ["CLOUD_RUN_EXECUTION", "BATCH_TASK_INDEX"])
def test_a_cloud_job_publishes_to_a_mounted_volume_but_not_to_its_own_disk(monkeypatch, platform):
    monkeypatch.setenv("BATCHMAP_MANIFEST", "gs://work/token/manifest.json")
    assert Output("/out/{name}").root == "/out/"
    monkeypatch.setenv(platform, "0")
    for template in ("/out/{name}", "/tmp/out/{name}"):
        with pytest.raises(ConfigError, match="would be lost when the job ends"):
            Output(template)
    # A mount that is neither the container's disk nor a tmpfs.
    assert Output("/proc/out/{name}").root == "/proc/out/"


@pytest.mark.parametrize("is_folder", [False, True])
@pytest.mark.parametrize(("name", "folder"), [("memos", "old"), ("notes", "new")])
def test_an_imported_file_takes_over_its_output_after_a_rename_or_a_move(tmp_path, name, folder, is_folder):
    url, place = f"sqlite:///{tmp_path}/ledger.db", Place(tmp_path)

    def run(name, folder, text):
        def handle(item):
            (item.out / f"{text}.out" if is_folder else item.out).write_text(text)

        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "a.txt").write_text(text)
        runner = InTask(handle, output=place.root + ("{stem}/" if is_folder else "{stem}.out"))
        return Pipeline(name, source=Files(tmp_path / folder), runner=runner, ledger=url).run().done

    assert run("notes", "old", "first") == 1
    with Ledger(url) as ledger:
        (tmp_path / folder).mkdir(exist_ok=True)
        Pipeline(name, source=Files(tmp_path / folder), runner=InTask(never), ledger=url).discover()
        ledger.import_done(name, [str(tmp_path / folder / "a.txt")], actor="me")
        for text in ("second", "and third"):
            assert run(name, folder, text) == 1
            assert list(place.files().values()) == [text]


@pytest.mark.parametrize(
    ("owner", "pipeline"), [("gs://in/up/sub/a.mp4", "clips"), ("gs://else/a.mp4", "other")]
)
def test_an_imported_file_takes_over_no_output_of_another_file(local, owner, pipeline):
    local.work("{stem}.webm", write, Item(owner, "1", 1), pipeline=pipeline)
    (verdict,) = local.work("{stem}.webm", never, Item("gs://in/up/a.mp4", "1", 1, imported=True))
    assert "is already the output of" in verdict.error


@pytest.mark.parametrize(
    ("template", "handler"), [("{reldir}/{stem}.txt", write), ("{reldir}/", writing("a.txt"))]
)
def test_a_local_output_and_its_name_are_flushed_before_its_receipt(local, monkeypatch, template, handler):
    output, flush, flushed = Path(local.root, "day/a.txt"), os.fsync, []

    def spy(descriptor):
        flush(descriptor)
        has_receipt = any(b"done" in log.read_bytes() or "done" in log.name for log in receipts())
        flushed.append((os.fstat(descriptor).st_ino, output.exists(), has_receipt))

    def receipts():
        return local.tmp_path.glob("staging/*/*")

    monkeypatch.setattr(os, "fsync", spy)

    assert [each.fate for each in local.work(template, handler, "day/a.mp4")] == [Fate.DONE]
    assert flushed[-2:] == [(output.stat().st_ino, False, False), (output.parent.stat().st_ino, True, False)]


def test_an_imported_result_takes_over_no_output_of_another_file(tmp_path):
    url, place = f"sqlite:///{tmp_path}/ledger.db", Place(tmp_path)
    first = Pipeline("first", source=Files(f"{tmp_path}/in/**"), runner=InTask(lambda item: 1), ledger=url)
    runner = InTask(lambda item: item.out.write_text(item.key), output=place.root + "{name}")
    second = Pipeline("second", source=Results(first), runner=runner, ledger=url)
    (tmp_path / "in/x").mkdir(parents=True)
    (tmp_path / "in/x/a").touch()
    assert first.run().ok and second.run().ok
    (tmp_path / "in/a").touch()
    assert first.run().ok
    second.discover()
    with Ledger(url) as ledger:
        ledger.import_done("second", [f"{tmp_path}/in/a"], actor="me")
    (tmp_path / "in/a").write_text("again")

    assert first.run().ok
    assert "is already the output of" in str(second.run())
    assert place.files() == {"a": f"{tmp_path}/in/x/a"}
