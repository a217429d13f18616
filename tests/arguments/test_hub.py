"""Against a stand-in for the hub, on this machine."""

import hashlib
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest

import halfstep
from halfstep.arguments.hub import local_model
from halfstep.errors import DataError, HalfstepError, ModelError
from tests.commands import call, classifier
from tests.models import run_onnxruntime
from tests.texts import sentiment_model, word_tokenizer

constants = pytest.importorskip("huggingface_hub.constants")
MODEL, OTHER = (classifier(seed=seed).SerializeToString() for seed in (0, 1))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        listing = re.fullmatch(r"/api/models/(\w+/\w+)(?:/revision/(\w+))?()", self.path)
        found = listing or re.fullmatch(r"/(\w+/\w+)/resolve/(\w+)/(.+)", self.path)
        name, revision, file = found.groups() if found else ("", "", "")
        files = self.server.repositories.get(name if revision in (None, "main") else f"{name}@{revision}")
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        if files is None:
            known = name in self.server.repositories
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound" if known else "RepoNotFound"})
        elif listing:
            self.answer(200, json.dumps({"id": name, "siblings": [{"rfilename": each} for each in files]}).encode(), {})
        elif name.endswith("gated"):
            self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            self.server.fetched.add(file)
            self.answer(200, files[file], {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[file]).hexdigest()})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.repositories, server.fetched = {}, set()
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    close_session = sys.modules["huggingface_hub"].close_session
    close_session()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    stop(server)
    close_session()


def stop(server):
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("hf://org/net", {"model.onnx": MODEL, "onnx/model.onnx": OTHER}),
        ("hf://org/net/", {"onnx/model_int8.onnx": OTHER, "onnx/model.onnx": MODEL}),
        (Path("hf://org/net"), {"weights/net.onnx": MODEL, "modeling.py": b""}),
        ("hf://org/net/b.onnx", {"model.onnx": OTHER, "b.onnx": MODEL}),
        ("hf://org/net/small", {"model.onnx": OTHER, "small/model.onnx": MODEL}),
    ],
)
def test_only_the_plain_or_the_named_file_is_fetched_and_the_cache_then_serves(name, files, hub, monkeypatch):
    hub.repositories["org/net"] = files
    assert Path(path := local_model(name)).read_bytes() == MODEL
    assert len(hub.fetched) == 1
    stop(hub)
    assert local_model(name) == path
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert local_model(name) == path


@pytest.mark.parametrize("name", ["hf://org/net@v2", "hf://org/net@v2/model.onnx", "hf://org/net/model.onnx@v2"])
def test_a_revision_is_honoured(name, hub):
    hub.repositories |= {"org/net": {"model.onnx": OTHER}, "org/net@v2": {"model.onnx": MODEL}}
    assert Path(local_model(name)).read_bytes() == MODEL


def test_external_data_comes_with_the_model(hub, tmp_path):
    onnx.save(classifier(), tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    files = {"onnx/model.onnx": tmp_path / "m.onnx", "onnx/weights.bin": tmp_path / "weights.bin"}
    hub.repositories["org/net"] = {name: path.read_bytes() for name, path in files.items()} | {"onnx/more.bin": b"1"}
    feed = {"x": np.ones((1, 3, 8, 8), np.float32)}
    scores = halfstep.load("hf://org/net", device="reference").run(feed)["scores"]
    np.testing.assert_allclose(scores, run_onnxruntime(classifier(), feed)["scores"], atol=1e-5)
    assert hub.fetched == set(files)


def test_trtexec_and_the_float_model_of_diff_take_a_name_too(hub):
    hub.repositories["org/net"] = {"model.onnx": MODEL}
    assert halfstep.trtexec("--onnx=hf://org/net", "--skipInference", "--device=reference").precision == "fp32"
    data = {"x": np.ones((2, 3, 8, 8), np.float32)}
    assert halfstep.diff(classifier(), "hf://org/net", data=data, fp32_model="hf://org/net", device="reference").samples


def test_the_tokenizer_is_the_repositorys_own_or_a_named_one(hub, capsys, tmp_path):
    model, tokenizer = sentiment_model().SerializeToString(), json.dumps(word_tokenizer()).encode()
    hub.repositories |= {"org/a": {"onnx/model.onnx": model, "tokenizer.json": tokenizer}, "org/b": {"b.onnx": model}}
    assert call(capsys, "build hf://org/a --device reference -o", tmp_path / "e.onnx").status == 0
    assert hub.fetched == {"onnx/model.onnx"}
    for name, tokenizer in (("hf://org/a", None), ("hf://org/b", "hf://org/a")):
        result = halfstep.run(name, ["good good"], tokenizer=tokenizer, device="reference")
        assert result.outputs["scores"].tolist() == [[0, 2]]
    with pytest.raises(DataError, match=r"there is no tokenizer\.json with hf://org/b\. Give --tokenizer"):
        halfstep.run("hf://org/b", ["good"])
    with pytest.raises(DataError, match=r"hf://org/b has no tokenizer\.json"):
        halfstep.run("hf://org/a", ["good"], tokenizer="hf://org/b")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf://org/none", "There is no repository hf://org/none"),
        ("hf://org/two@v9", "has no revision 'v9'"),
        ("hf://org/two", "has no model.onnx, but a.onnx, b.onnx. Name one, as in hf://org/two/a.onnx"),
        ("hf://org/two/c.onnx", "has no file c.onnx. Its ONNX files are a.onnx, b.onnx"),
        ("hf://org/torch", "has no ONNX file"),
        ("hf://org/gated", "is gated"),
        ("hf://org", "Write hf://ORG/NAME"),
    ],
)
def test_each_failure_names_its_cause(name, message, hub):
    hub.repositories["org/two"] = {"a.onnx": MODEL, "b.onnx": MODEL}
    hub.repositories |= {"org/torch": {"model.safetensors": b""}, "org/gated": {"model.onnx": MODEL}}
    with pytest.raises(HalfstepError, match=message):
        halfstep.load(name)


def test_without_the_hub_or_its_package(hub, monkeypatch):
    hub.repositories["org/net"] = {"model.onnx": MODEL, "model_int8.onnx": OTHER}
    local_model("hf://org/net/model_int8.onnx")
    stop(hub)
    with pytest.raises(ModelError, match="the hub cannot be reached"):
        halfstep.load("hf://org/other")
    with pytest.raises(ModelError, match=r"no model\.onnx in the hub's cache, but model_int8\.onnx"):
        halfstep.load("hf://org/net")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        halfstep.load("hf://org/other")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ModelError, match=r"needs the package huggingface_hub.*\[hub\]"):
        halfstep.load("hf://org/net")
