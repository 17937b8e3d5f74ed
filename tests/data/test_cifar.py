import hashlib
import http.server
import io
import tarfile
import threading
from dataclasses import replace

import numpy as np
import pytest

import fedjax_act as fa
from fedjax_act.data.sources import cifar, download
from fedjax_act.data.sources.download import Download

pytestmark = pytest.mark.quick

NAME = "cifar-10-binary.tar.gz"
IMAGES = np.random.default_rng(0).integers(256, size=(24, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(24) % 10


def record(number):
    planes = (IMAGES[number, :, :, colour].tobytes() for colour in range(3))
    return bytes([LABELS[number]]) + b"".join(planes)


FILES = {
    f"cifar-10-batches-bin/{name}.bin": b"".join(map(record, range(4 * n, 4 * n + 4)))
    for n, name in enumerate([*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"])
} | {"cifar-10-batches-bin/batches.meta.txt": b"a\nb\nc\ncat\ne\nf\ng\nh\ni\nj\n\n"}


def make_archive():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in reversed(FILES.items()):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


ARCHIVE = make_archive()


def assert_is_the_data(dataset):
    for part, rows in ((dataset.train, slice(20)), (dataset.test, slice(20, None))):
        np.testing.assert_array_equal(part["x"], IMAGES[rows])
        np.testing.assert_array_equal(part["y"], LABELS[rows])
    assert dataset.class_names[3] == "cat"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "cifar-10-batches-bin").mkdir()
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path / "cifar-10-batches-bin"


@pytest.fixture
def server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            status, body, announced = server.first.pop() if server.first else server.answer
            self.send_response(status)
            if announced is not None:
                self.send_header("Content-Length", str(announced))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.first = []
    server.requests, server.answer = 0, (200, ARCHIVE, len(ARCHIVE))
    url = f"http://127.0.0.1:{server.server_port}/{NAME}"
    archive = Download(url, hashlib.sha256(ARCHIVE).hexdigest())
    monkeypatch.setitem(
        cifar.LAYOUTS, "cifar10", replace(cifar.LAYOUTS["cifar10"], archive=archive)
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_the_folder_or_its_parent(folder):
    assert_is_the_data(fa.load_dataset("cifar10", data_dir=folder))
    assert_is_the_data(fa.load_dataset("CIFAR-10", data_dir=folder.parent))


def test_cifar100_has_the_fine_labels(tmp_path):
    fine = 99 - 4 * np.arange(24)
    records = [bytes([number % 20, fine[number]]) + record(number)[1:] for number in range(24)]
    (tmp_path / "train.bin").write_bytes(b"".join(records[:20]))
    (tmp_path / "test.bin").write_bytes(b"".join(records[20:]))
    dataset = fa.load_dataset("cifar100", data_dir=tmp_path)
    np.testing.assert_array_equal(np.concatenate([dataset.train["x"], dataset.test["x"]]), IMAGES)
    np.testing.assert_array_equal(np.concatenate([dataset.train["y"], dataset.test["y"]]), fine)
    assert dataset.class_names[99] == "99"
    (tmp_path / "fine_label_names.txt").write_text("".join(f"kind_{n}\r\n" for n in range(100)))
    assert fa.load_dataset("cifar100", data_dir=tmp_path).class_names[99] == "kind_99"
    (tmp_path / "fine_label_names.txt").write_text("apple\n")
    with pytest.raises(fa.InputError, match="names 1 classes, not 100"):
        fa.load_dataset("cifar100", data_dir=tmp_path)


def test_the_archive_in_the_data_folder(tmp_path):
    (tmp_path / NAME).write_bytes(ARCHIVE)
    assert_is_the_data(fa.load_dataset("cifar10", data_dir=tmp_path))


@pytest.mark.parametrize("content", [b"<html>", ARCHIVE[:30_000]], ids=["a page", "cut short"])
def test_a_damaged_archive(tmp_path, content):
    (tmp_path / NAME).write_bytes(content)
    with pytest.raises(fa.InputError, match=f"Cannot read .*{NAME}"):
        fa.load_dataset("cifar10", data_dir=tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(record(0)),
        lambda path: path.write_bytes(b"\x0a" + path.read_bytes()[1:]),
    ],
)
def test_a_missing_short_or_mislabelled_file_is_named(folder, damage):
    damage(folder / "data_batch_3.bin")
    with pytest.raises(fa.InputError, match=r"data_batch_3\.bin.*fresh copy"):
        fa.load_dataset("cifar10", data_dir=folder)


def test_a_wrong_data_folder_starts_no_download(server, tmp_path):
    with pytest.raises(fa.InputError, match="holds neither cifar-10-batches-bin"):
        fa.load_dataset("cifar10", data_dir=tmp_path)
    assert server.requests == 0


def test_it_is_downloaded_once(server):
    messages = []
    for _ in range(2):
        assert_is_the_data(fa.load_dataset("cifar10", notify=messages.append))
    assert server.requests == len(messages) == 1


def test_a_download_that_breaks_off_is_tried_again_and_shows_its_progress(server, monkeypatch):
    monkeypatch.setattr(download, "_SECONDS_BETWEEN_REPORTS", 0)
    server.first, messages = [(200, ARCHIVE[:999], len(ARCHIVE)), (503, b"", 0)], []
    assert_is_the_data(fa.load_dataset("cifar10", notify=messages.append))
    assert (server.requests, messages[-1]) == (3, "  0 of 0 MB")


def test_a_damaged_cache_is_replaced(server, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / NAME).write_bytes(ARCHIVE[:100])
    assert_is_the_data(fa.load_dataset("cifar10"))
    assert (tmp_path / "cache" / NAME).read_bytes() == ARCHIVE


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((200, b"<html>Please log in</html>", 26), "wrong checksum"),
        ((404, b"<html>Gone</html>", 17), "answered 404"),
        ((200, ARCHIVE[:999], len(ARCHIVE)), "connection failed"),
        ((200, ARCHIVE[:999], None), "wrong checksum"),
        (None, "connection failed"),
    ],
    ids=["error page", "not found", "cut off", "cut off unnoticed", "no network"],
)
def test_a_failed_download_says_what_to_do_and_caches_nothing(server, tmp_path, answer, cause):
    server.answer = answer
    if answer is None:
        server.shutdown()
        server.server_close()
    with pytest.raises(fa.InputError, match=f"{NAME}.*{cause}.*data_dir"):
        fa.load_dataset("cifar10")
    assert list((tmp_path / "cache").iterdir()) == []
