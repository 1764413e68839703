"""Loading by hub id, from a stand-in for the hub that this test serves on the loopback interface."""

import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

import numoe
from numoe.checkpoints import read_layer
from numoe.testing import assert_same_bits
from tests.numoe.torch_support import small_model

MODEL, COMMIT = "someone/model", "c0" * 20


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, path = self.server, self.server.folder / self.path.rpartition("/")[2]
        missing = (
            "RepoNotFound" if not self.path.startswith(f"/{MODEL}/") else None if path.exists() else "EntryNotFound"
        )
        data, headers, status = b"", {"X-Repo-Commit": COMMIT, "X-Error-Code": missing}, 404
        if not missing:
            data, status = path.read_bytes(), 200
            headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{sha256(data).hexdigest()}"'}
        if not missing and hub.has_ranges and "Range" in self.headers:
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
            data, status = data[start : last + 1], 206
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        return data

    def do_GET(self):
        data = self.do_HEAD()[: self.server.most_bytes]
        self.server.sent.append(len(data))
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture(params=["1GB", "500KB"], ids=["one file", "shards"])
def hub(request, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.sent, server.has_ranges, server.most_bytes = tmp_path / "served", [], True, None
    small_model("olmoe", num_hidden_layers=4).save_pretrained(server.folder, max_shard_size=request.param)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {"ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False}
    settings["HUGGINGFACE_CO_URL_TEMPLATE"] = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def assert_is_layer_2(layer, hub):
    expected = numoe.load(hub.folder, layer=2)
    assert_same_bits(layer.router_weight, expected.router_weight)
    for name in ("gate", "up", "down"):
        assert_same_bits(getattr(layer.experts, name), getattr(expected.experts, name))


def test_only_the_layer_is_downloaded_and_only_once(hub, monkeypatch, capsys):
    layer = numoe.load(MODEL, layer=2)
    assert_is_layer_2(layer, hub)
    assert 1 < sum(hub.sent) / (3 * layer.experts.gate.data.nbytes) < 1.06
    assert len(hub.sent) < 12  # For 25 tensors.
    assert f"layer 2 of {MODEL}: 100%" in capsys.readouterr().err
    hub.sent.clear()
    assert_is_layer_2(numoe.load(MODEL, layer=2), hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_is_layer_2(numoe.load(MODEL, layer=2), hub)
    assert not hub.sent
    with pytest.raises(FileNotFoundError, match="it is not in the cache"):
        numoe.load(MODEL, layer=0)


def test_a_rank_downloads_only_its_experts(hub):
    experts = read_layer(MODEL, 2, None, lambda count: range(2, 4))["experts"]
    assert_same_bits(experts.down.data, numoe.load(hub.folder, layer=2).experts.down.data[2:4])
    assert sum(hub.sent) < 1.25 * 3 * experts.gate.data.nbytes


def test_a_broken_download_leaves_nothing_wrong_behind(hub):
    hub.most_bytes = 100_000
    with pytest.raises(OSError, match=r"downloading model.*safetensors of someone/model failed"):
        numoe.load(MODEL, layer=2)
    hub.most_bytes = None
    assert_is_layer_2(numoe.load(MODEL, layer=2), hub)


def test_whole_files_in_the_cache_serve_where_the_server_has_no_ranges(hub):
    hub.has_ranges = False
    with pytest.raises(OSError, match="does not send parts of files"):
        numoe.load(MODEL, layer=2)
    for path in hub.folder.glob("*.safetensors"):
        huggingface_hub.hf_hub_download(MODEL, path.name)
    assert_is_layer_2(numoe.load(MODEL, layer=2), hub)


def test_of_a_gguf_file_only_the_header_and_the_layer_are_downloaded(hub, monkeypatch, tmp_path):
    from tests.numoe.gguf.test_files import block, write

    monkeypatch.setattr("numoe.checkpoints.sources.Hub.bytes_to_read_ahead", 4096)
    monkeypatch.chdir(tmp_path)
    (hub.folder / "config.json").unlink()
    write(hub.folder / "m.gguf", block(0) | block(1), vocabulary=5000, split_max_tensors=7)
    name, expected = f"{MODEL}/Q4_K_M/m-00001-of-00002.gguf", block(1)["blk.1.ffn_down_exps.weight"][0]
    experts = numoe.load(name, layer=1).experts
    assert_same_bits(experts.down.data, expected)
    assert sum(hub.sent) < 1.1 * sum(matrix.data.nbytes for matrix in experts.matrices)
    hub.sent.clear()
    assert_same_bits(numoe.load(name, layer=1).experts.down.data, expected)
    with pytest.raises(FileNotFoundError, match=r"gave no absent\.gguf for it: there is no such file"):
        numoe.load(f"{MODEL}/absent.gguf")
    (tmp_path / "someone").mkdir()
    with pytest.raises(FileNotFoundError, match=r"someone/model/Q4_K_M has no m-00001"):
        numoe.load(name)
    assert not hub.sent


def test_what_is_missing_is_named(hub):
    with pytest.raises(FileNotFoundError, match=r"someone/else is no folder.* there is no such model"):
        numoe.load("someone/else")
    for path in hub.folder.glob("*.safetensors"):
        path.unlink()
    with pytest.raises(FileNotFoundError, match=r"gave no model.*\.safetensors for it: there is no such file"):
        numoe.load(MODEL)
