import json
import os

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper

from halfstep.errors import HalfstepError, ModelError, UsageError
from halfstep.ir import limits
from halfstep.ir.onnx.proto import from_proto, to_proto
from halfstep.ops.onnxruntime.session import Session
from halfstep.ops.shapes import default_shapes, infer
from halfstep.passes.load import load_model
from tests.models import Net, relative_error, run_onnxruntime


def linear():
    net = Net()
    return net.model(net.Relu(net.MatMul(net.input("x", ["n", 64]), net.weight(64, 32, name="w"))))


def save_external(folder):
    folder.mkdir(exist_ok=True)
    onnx.save(linear(), folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "model.onnx"


def parse(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21, "local": 1]>' + text)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"just some notes\n", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"),
        (b"PK\x03\x04 weights", "zip archive"),
        (b"\x80\x02}q\x00.", "pickles are never loaded"),
        (b"ftrt" + bytes(100), "TensorRT plan file"),
        (b'\x0e\0\0\0{"stride": 32}ptrt' + bytes(100), "TensorRT plan file"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (linear().SerializeToString()[:3000], "cut short"),
    ],
)
def test_a_file_that_is_no_model_is_named_with_the_cause(tmp_path, contents, message):
    (tmp_path / "bad.onnx").write_bytes(contents)
    with pytest.raises(ModelError, match=f"bad.onnx.*{message}"):
        load_model(tmp_path / "bad.onnx")


def test_other_wrong_sources(tmp_path):
    save_external(tmp_path)
    with pytest.raises(ModelError, match=r"is a folder.*model\.onnx"):
        load_model(tmp_path)
    with pytest.raises(ModelError, match="does not exist"):
        load_model(tmp_path / "absent.onnx")
    with pytest.raises(ModelError, match="not int"):
        load_model(3)
    with pytest.raises(UsageError, match="only for a PyTorch module"):
        load_model(linear(), np.zeros(3))


def test_damage_gives_only_our_errors(tmp_path):
    net = Net(opset=11)
    conv = net.Conv(net.Pad(net.input("x", ["n", 1, 4, 4]), [0, 0, 1, 1] * 2), net.weight(2, 1, 1, 1), strides=[1, 1])
    normalised = net.BatchNormalization(conv, *[[1.0, 2.0]] * 4)
    whole = net.model(net.Softmax(net.Unsqueeze(normalised, axes=[0]))).SerializeToString()
    refused = 0
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << net.random.integers(8)
        (tmp_path / "model.onnx").write_bytes(damaged)
        try:
            graph = load_model(tmp_path / "model.onnx")
            infer(graph, default_shapes(graph))
        except HalfstepError:
            refused += 1
    assert refused > len(whole) / 3


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[first] a = Add(x, b) [second] b = Relu(a) [last] y = Relu(b)", "cycle through node '(first|second)'"),
        ("[reader] y = Add(x, ghost)", "'reader'.*'ghost'"),
        ("z = Relu(x)", "output 'y'"),
        ("y = Relu(x) [again] y = Abs(x)", "'again'.*already exists"),
        ("[odd] y = local.Unheard(x)", "Nothing can run node 'odd'"),
        ("[wrong] y = Softmax<axis = 1.5>(x)", "'wrong'.*'axis'"),
        ("[short] y = Add(x)", "'short'.*cannot take 1 inputs"),
    ],
)
def test_a_broken_graph_names_its_node(body, message):
    with pytest.raises(ModelError, match=message):
        load_model(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


def test_nodes_are_sorted_and_named_repeatably():
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(b) [same] b = Abs(a) [same] a = Exp(x) }")
    assert [(node.op, node.name) for node in load_model(model).nodes] == [
        ("Exp", "same_1"),
        ("Abs", "same"),
        ("Neg", "Neg_0"),
    ]


def test_anonymous_dimensions_are_free_and_untied():
    net = Net()
    graph = net.graph(net.Relu(net.input("x", [-1, None, "?", "n", 3])))
    assert graph.inputs[0].shape == ("x_dim0", "x_dim1", "x_dim2", "n", 3)


def test_initializers_are_constants_even_if_sparse_or_listed_as_inputs():
    model = parse("g (float[2, 2] x, float[1] w) => (float[2, 2] y) <float[1] w = {2}> { a = Mul(x, w) y = Add(a, s) }")
    values, indices = numpy_helper.from_array(np.float32([5]), "s"), numpy_helper.from_array(np.int64([[1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    graph = load_model(model)
    assert [spec.name for spec in graph.inputs] == ["x"]
    assert Session(graph).run({"x": np.ones((2, 2), np.float32)})["y"].tolist() == [[2, 2], [7, 2]]


def test_functions_are_inlined_with_their_default_attributes():
    graph = load_model(
        parse("""g (float[2] x) => (float[2] y) { a = local.Leak(x) y = local.Leak<slope = 0.25>(a) }
        <domain: "local", opset_import: ["": 20]>
        Leak <slope: float = 0.5> (p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }""")
    )
    assert [node.attributes["alpha"] for node in graph.nodes] == [0.5, 0.25]
    assert graph.opsets == {"": 21}


def test_functions_that_never_end_or_multiply_are_refused():
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    main = "g (float[2] x) => (float[2] y) { y = local.F0(x) }"
    with pytest.raises(ModelError, match="deeper than the limit"):
        load_model(parse(main + header + "F0 (p) => (q) { q = local.F0(p) }"))
    levels = [f"{header} F{i} (p) => (q) {{ m = local.F{i + 1}(p) q = local.F{i + 1}(m) }}" for i in range(22)]
    with pytest.raises(ModelError, match=r"limit of .* nodes"):
        load_model(parse(main + "".join(levels)))


def test_limits(monkeypatch, tmp_path):
    model = linear()
    model.graph.initializer[0].dims[:] = [1 << 20, 1 << 20]
    with pytest.raises(ModelError, match=r"'w'.*limit"):
        load_model(model)
    monkeypatch.setattr(limits, "MAX_NODES", 1)
    onnx.save(linear(), tmp_path / "model.onnx")
    with pytest.raises(ModelError, match="limit of 1 nodes"):
        load_model(tmp_path / "model.onnx")


@pytest.mark.parametrize("depth", [26, 60])
def test_deep_nesting_is_refused(tmp_path, depth):
    model = parse("g (bool c) => (bool y) { y = Not(c) }")
    node = model.graph.node[0]
    for _ in range(depth):
        node.op_type = "If"
        node = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g.node.add()
    (tmp_path / "deep.onnx").write_bytes(model.SerializeToString())
    for source in (tmp_path / "deep.onnx", model):
        with pytest.raises(ModelError, match="deeper than the limit"):
            load_model(source)


def test_external_data_is_read_and_its_absence_named(tmp_path):
    path = save_external(tmp_path)
    assert np.array_equal(load_model(path).constants["w"], load_model(linear()).constants["w"])
    unloaded = onnx.load(path, load_external_data=False)
    assert from_proto(unloaded, tmp_path).constants["w"].shape == (64, 32)
    with pytest.raises(ModelError, match=r"weights\.bin.*path"):
        load_model(unloaded)
    os.truncate(tmp_path / "weights.bin", 100)
    with pytest.raises(ModelError, match=r"weights\.bin is cut short"):
        load_model(path)
    (tmp_path / "weights.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match=r"weights\.bin is a Git LFS pointer"):
        load_model(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(ModelError, match=r"weights\.bin is missing"):
        load_model(path)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, way):
    path = save_external(tmp_path / "model")
    outside = (path.parent / "weights.bin").rename(tmp_path / "weights.bin")
    (path.parent / "link.bin").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    location = {"parent": "../weights.bin", "absolute": str(outside), "link": "link.bin"}[way]
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        load_model(path)


def test_external_data_in_a_functions_default_graph_is_not_read_from_the_working_folder(tmp_path, monkeypatch):
    model = parse("""
        main (float[2] x) => (float[2] y) { y = local.Choose (x) }
        <domain: "local", opset_import: ["": 21]>
        Choose (x) => (y) {
            always = Constant <value = bool {1}> ()
            z = If (always) <then_branch: graph = @branch, else_branch: graph = @branch>
            y = Add (x, z)
        }""")
    branch = onnx.parser.parse_graph("branch () => (float[2] out) { out = Identity (w) }")
    hidden = branch.initializer.add(name="w", data_type=1, dims=[2], data_location=onnx.TensorProto.EXTERNAL)
    hidden.external_data.add(key="location", value="private.bin")
    model.functions[0].attribute_proto.append(helper.make_attribute("branch", branch))
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "model.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "private.bin").write_bytes(bytes(8))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match=r"model/private\.bin is missing"):
        load_model("model/model.onnx")


def test_a_download_made_of_links_loads(tmp_path):
    blobs, snapshot = save_external(tmp_path / "blobs").parent, tmp_path / "snapshot"
    snapshot.mkdir()
    for index, name in enumerate(["model.onnx", "weights.bin"]):
        (blobs / name).rename(blobs / f"blob{index}")
        (snapshot / name).symlink_to(f"../blobs/blob{index}")
    assert load_model(snapshot / "model.onnx").constants["w"].shape == (64, 32)


@pytest.mark.parametrize("shared_files", [["weights.bin"], ["model.onnx"], ["model.onnx", "weights.bin"]])
def test_a_download_whose_blobs_link_on_to_a_shared_store(tmp_path, shared_files):
    store, snapshot = tmp_path / "blobs", tmp_path / "repository" / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    blobs = save_external(tmp_path / "repository" / "blobs").parent
    for index, name in enumerate(["model.onnx", "weights.bin"]):
        blob = (blobs / name).rename(blobs / f"blob{index}")
        (snapshot / name).symlink_to(f"../../blobs/blob{index}")
        if name in shared_files:
            (store / f"0{index}").mkdir(parents=True)
            blob.rename(store / f"0{index}" / "hash")
            blob.symlink_to(f"../../blobs/0{index}/hash")
    with pytest.raises(ModelError, match="outside the model's folder"):
        load_model(snapshot / "model.onnx")
    (store / ".huggingface-shared-blobs").write_text("1")
    assert load_model(snapshot / "model.onnx").constants["w"].shape == (64, 32)


def test_the_callers_proto_is_untouched_and_origins_survive_a_round_trip():
    net = Net(opset=9)
    conv = net.Conv(net.input("x", [1, 2, 4, 4]), net.weight(2, 2, 1, 1), name="conv")
    model = net.model(net.Mul(conv, 2.0, name="scale"))
    before = model.SerializeToString()
    again = from_proto(to_proto(load_model(model)))
    assert model.SerializeToString() == before
    assert [node.origins for node in again.nodes] == [("conv", "scale")]


def test_a_pytorch_module_has_named_inputs_and_a_free_batch():
    torch = pytest.importorskip("torch")

    class Head(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3), torch.nn.GELU())

        def forward(self, features, offset):
            return {"scores": self.layers(features) + offset}

    torch.manual_seed(0)
    module = Head()
    graph = load_model(module, (torch.randn(2, 4), np.zeros((2, 3), np.float32)))
    assert module.training
    assert [(spec.name, spec.shape) for spec in graph.inputs] == [("features", ("batch", 4)), ("offset", ("batch", 3))]
    features, offset = torch.randn(5, 4), torch.randn(5, 3)
    scores = Session(graph).run({"features": features.numpy(), "offset": offset.numpy()})["scores"]
    assert relative_error(scores, module.eval()(features, offset)["scores"].detach()) < 1e-5
    with pytest.raises(UsageError, match="needs example inputs"):
        load_model(module)
    with pytest.raises(ModelError, match="fails on the example inputs"):
        load_model(module, {"features": torch.randn(2, 9), "offset": offset})


@pytest.mark.parametrize("name", ["blazeface_nms", "ppocr_mobile_v2_cls", "silero_vad", "ultraface_rfb_320"])
def test_real_models_keep_their_meaning(shared, name):
    folder, random = shared / "data" / "models", np.random.default_rng(0)
    inputs = json.loads((folder / "models.json").read_text())[f"{name}.onnx"]["inputs"]
    feed = {key: np.asarray(random.uniform(*v["range"], v["shape"]), v["dtype"]) for key, v in inputs.items()}
    graph = load_model(folder / f"{name}.onnx")
    assert graph.opsets == {"": 21}
    assert not {"BatchNormalization", "Constant"} & {node.op for node in graph.nodes}
    actual = Session(graph, threads=1).run(feed)
    for output, expected in run_onnxruntime(folder / f"{name}.onnx", feed).items():
        assert relative_error(actual[output], expected) < 1e-5
