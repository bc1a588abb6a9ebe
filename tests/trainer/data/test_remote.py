"""A data set whose files are on a web server, as those of the Hub are. This one is on loopback."""

import asyncio
import gzip
import json
import threading
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet
import pytest

from tests.trainer.data.test_hub import offline, rows, write_data_set  # noqa: F401
from trainer.data import hub
from trainer.data.dataset import read_data
from trainer.utils.errors import InputError

FILES = {"train": ["train-0.parquet", "train-1.jsonl.gz"], "test": ["test.json"]}
ASKED = [row["question"] for row in rows("plain", "train")]


@pytest.fixture
def server(tmp_path):
    """Serves FILES. `fetched` has those whose content was asked for, and `broken` fails those."""
    from aiohttp import web

    (root := tmp_path / "www").mkdir()
    train = rows("plain", "train")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(train[:3]), root / "train-0.parquet")
    lines = "\n".join(map(json.dumps, train[3:]))
    (root / "train-1.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (root / "test.json").write_text(json.dumps(rows("plain", "test")))
    state = SimpleNamespace(fetched=set(), broken=False)

    async def answer(request):
        if request.method == "GET":
            state.fetched.add(request.match_info["name"])
            if state.broken:
                raise web.HTTPForbidden()
        return web.FileResponse(root / request.match_info["name"])

    app, loop = web.Application(), asyncio.new_event_loop()
    app.router.add_get("/{name}", answer)
    loop.run_until_complete((runner := web.AppRunner(app)).setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    state.address = f"http://127.0.0.1:{runner.addresses[0][1]}"
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield state
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def go_offline(server, tmp_path, monkeypatch):
    """`example/sums` has the server's files. A call is like a new process that has no network."""
    import datasets

    urls = {split: [f"{server.address}/{name}" for name in FILES[split]] for split in FILES}
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")
    monkeypatch.setattr(datasets.config, "STREAMING_READ_RETRY_INTERVAL", 0)
    with monkeypatch.context() as online:
        online.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        online.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        builder = datasets.load_dataset_builder("json", data_files=urls)
        online.setattr(datasets, "load_dataset_builder", lambda *_: builder)
        server.fetched.clear()
        yield lambda: (online.undo(), hub._from_hub.cache_clear())
    hub._from_hub.cache_clear()


def asked(name, limit=None):
    return [row.messages[0]["content"] for row in read_data(Path(name), limit)]


def test_only_the_split_is_downloaded_and_it_serves_without_the_hub(server, go_offline, capsys):
    assert asked("example/sums") == ASKED
    assert server.fetched == set(FILES["train"])
    go_offline()
    server.broken = True
    assert asked("example/sums") == ASKED
    assert capsys.readouterr().err.count("using the last download of example/sums") == 1
    assert asked("example/sums", 2) == ASKED[:2]
    with pytest.raises(InputError, match="cannot load the data set example/sums::test"):
        asked("example/sums::test")


def test_a_download_that_has_lost_a_file_is_not_taken_for_the_whole(go_offline):
    last = list(read_data(Path("example/sums")))[-1]
    go_offline()
    Path(last.where.rpartition(":")[0]).unlink()
    with pytest.raises(InputError, match="cannot load the data set example/sums"):
        asked("example/sums")


@pytest.mark.parametrize(("limit", "files"), [(2, 1), (4, 2)])
def test_a_few_rows_are_streamed_from_the_files_that_hold_them(
    server, go_offline, tmp_path, limit, files
):
    assert asked("example/sums", limit) == ASKED[:limit]
    assert server.fetched == set(FILES["train"][:files])
    assert not any(tmp_path.glob("downloads/*"))
    go_offline()
    with pytest.raises(InputError, match="cannot load the data set"):
        asked("example/sums")


@pytest.mark.parametrize(("limit", "message"), [(2, "cannot fetch http://"), (None, "cannot load")])
def test_a_refused_request_is_not_called_a_damaged_file(server, go_offline, limit, message):
    server.broken = True
    with pytest.raises(InputError, match=f"{message}.*403.*\n.*HF_TOKEN"):
        asked("example/sums", limit)


def test_what_datasets_itself_has_cached_serves_without_the_hub(tmp_path):
    import datasets

    datasets.load_dataset(str(write_data_set(tmp_path / "sums", ["plain"])))
    # Where it would be if it had come from the Hub.
    (tmp_path / "cache" / "sums").rename(tmp_path / "cache" / "example___sums")
    assert asked("example/sums:plain") == ASKED
