"""Downloads from a local server that fails in the ways that real ones do."""

import http.server
import threading
from collections import Counter

import pytest

import lightning_gnn as lg
from lightning_gnn.builder.sources import remote
from lightning_gnn.builder.sources.files import File, matches
from tests.builder.graphs import build

TABLE = b"id\n" + b"".join(b"%d\n" % i for i in range(100))


class Flaky(http.server.BaseHTTPRequestHandler):
    """Answers each GET of a path with the next of `server.faults[path]`, and then properly."""

    def do_HEAD(self):
        faults = self.server.faults.get(self.path.partition("?")[0], [])
        is_down = faults and isinstance(faults[0], int)
        self.start(faults[0] if is_down else 200, len(self.body()))

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.gets[path] += 1
        faults = self.server.faults.get(path)
        fault = faults.pop(0) if faults else None
        if isinstance(fault, int):
            self.start(fault, 0)
        elif fault == "silent":
            self.server.finished.wait(5)
        elif fault != "hung up":
            self.start(200, None if fault == "cut, with no length" else len(self.body()))
            self.wfile.write(self.body()[:23] if fault else self.body())

    def body(self):
        return b'<a href="a.csv"></a><a href="b.csv"></a>' if self.is_folder() else TABLE

    def is_folder(self):
        return "." not in self.path

    def start(self, status, length):
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if self.is_folder() else "text/csv")
        if length is not None:
            self.send_header("Content-Length", str(length))
        self.end_headers()

    def log_message(self, *_):
        return


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_SECONDS", (0.01, 0.02))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as server:
        server.faults, server.gets, server.finished = {}, Counter(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.mark.parametrize("fault", [503, 429, "cut", "cut, with no length", "hung up", "silent"])
def test_a_passing_fault_is_outlasted(tmp_path, monkeypatch, server, fault):
    if fault == "silent":
        monkeypatch.setattr(remote, "SILENCE_SECONDS", 0.5)
    file = File(f"{server.url}/a.csv")
    server.faults["/a.csv"] = [fault] * 2
    file.fetch(tmp_path)
    assert file.path.read_bytes() == TABLE
    server.faults["/a.csv"] = [fault]
    assert file.head(10**6) == TABLE


def test_a_build_outlasts_faults(tmp_path, server, caplog):
    server.faults["/a.csv"] = [502, "cut"]
    assert build(tmp_path, {"files": f"{server.url}/a.csv?key=secret"}).num_nodes() == 100
    assert "HTTP 502" in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize("pattern", ["parts/", "parts/*.csv"])
def test_a_fault_hides_no_shard(server, pattern):
    server.faults = {"/parts/": [503], "/parts/b.csv": [503]}
    found = matches(server.url, pattern)
    assert list(found.values()) == [f"{server.url}/parts/{name}.csv" for name in "ab"]


@pytest.mark.parametrize(
    ("fault", "gets", "message"),
    [
        (500, 3, "a.csv in 3 tries: HTTP 500"),
        ("cut, with no length", 3, f"in 3 tries: .* after 23 of {len(TABLE)} bytes"),
        (403, 1, "a.csv: HTTP 403"),
        (404, 1, "a.csv: HTTP 404"),
    ],
)
def test_a_lasting_fault_is_an_error(tmp_path, server, fault, gets, message):
    server.faults["/a.csv"] = [fault] * 9
    with pytest.raises(lg.InputError, match=message):
        File(f"{server.url}/a.csv?key=secret").fetch(tmp_path)
    assert server.gets["/a.csv"] == gets


def test_a_forbidden_file_is_not_called_missing(server):
    server.faults["/a.csv"] = [403] * 9
    with pytest.raises(lg.InputError, match="HTTP 403"):
        matches(server.url, "a.csv")
