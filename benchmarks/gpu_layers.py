"""Long attention and narrow groups in FP16 on an NVIDIA GPU, against their roofline and the kernels of PyTorch."""

import statistics
from functools import partial

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import halfstep
from benchmarks.cases import relative_l2
from halfstep.measure.speed.roofline import measure_roofline

ATTENTIONS = ((8, 12, 1500, 64), (2, 16, 4096, 64), (2, 16, 4096, 128))
CONVOLUTIONS = ((96, 56, 7, 96), (144, 56, 3, 144), (128, 56, 3, 32), (256, 28, 3, 32), (512, 14, 3, 32))
"""The channels, the image's side, the kernel's side and the groups."""
BATCH = 32


def model_of(nodes, feed, constants):
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT16, x.shape) for name, x in feed.items()]
    result = helper.make_tensor_value_info("y", TensorProto.FLOAT16, None)
    weights = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "layer", inputs, [result], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def attention(torch, rng, shape):
    feed = {name: rng.standard_normal(shape, np.float32).astype(np.float16) for name in "qkv"}
    nodes = [
        helper.make_node("Transpose", ["k"], ["keys"], perm=[0, 1, 3, 2]),
        helper.make_node("MatMul", ["q", "keys"], ["dots"]),
        helper.make_node("Mul", ["dots", "scale"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["weights"]),
        helper.make_node("MatMul", ["weights", "v"], ["y"]),
    ]
    peer = partial(
        torch.nn.functional.scaled_dot_product_attention, *(torch.from_numpy(x).cuda() for x in feed.values())
    )
    return model_of(nodes, feed, {"scale": np.array(shape[-1] ** -0.5, np.float16)}), feed, peer


def convolution(torch, rng, sizes):
    channels, side, kernel, groups = sizes
    x = rng.standard_normal((BATCH, channels, side, side), np.float32).astype(np.float16)
    w = (rng.standard_normal((channels, channels // groups, kernel, kernel)) / kernel).astype(np.float16)
    node = helper.make_node("Conv", ["x", "w"], ["y"], group=groups, pads=[kernel // 2] * 4)
    sides = (torch.from_numpy(each).cuda().contiguous(memory_format=torch.channels_last) for each in (x, w))
    return (
        model_of([node], {"x": x}, {"w": w}),
        {"x": x},
        partial(torch.conv2d, *sides, padding=kernel // 2, groups=groups),
    )


def milliseconds(torch, call, repeats=10):
    graph, (start, end) = torch.cuda.CUDAGraph(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()

    def once():
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / repeats

    return statistics.median(once() for _ in range(5))


def main():
    import torch

    torch.backends.cudnn.benchmark = True
    for make, sizes in [*((attention, each) for each in ATTENTIONS), *((convolution, each) for each in CONVOLUTIONS)]:
        model, feed, peer = make(torch, np.random.default_rng(0), sizes)
        engine = halfstep.build(model, precision="fp16", device="cuda")
        error = relative_l2(engine.run(feed), {"y": peer().cpu()})
        layer = next(each for each in measure_roofline(engine, feed, 5).layers if each.product)
        print(
            f"{make.__name__:12} {sizes!s:20} {layer.time_ms:.4f} ms, PyTorch {milliseconds(torch, peer):.4f}, "
            f"least {layer.least_ms:.4f}, apart by {error:.0e}, {layer.tactic}, {torch.cuda.get_device_name()}",
            flush=True,
        )


if __name__ == "__main__":
    main()
