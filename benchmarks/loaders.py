"""Loads a model into a peer, at its fastest settings. Each loader imports its own library, and no other."""


def onnxruntime_session(path, threads, shapes=None):
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    for name, size in _named_sizes(path, shapes).items() if shapes else ():
        options.add_free_dimension_override_by_name(name, size)
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def onnxruntime_runner(path, threads, shapes=None):
    session = onnxruntime_session(path, threads, shapes)
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(names, feed), strict=True))


def openvino_runner(path, threads, shapes, float_type):
    import openvino

    core = openvino.Core()
    if float_type == "bf16" and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        return None
    model = core.read_model(path)
    if shapes:
        model.reshape({name: openvino.PartialShape(list(shape)) for name, shape in shapes.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": float_type,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # It would pin the calling thread, which every side shares.
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True)


def _named_sizes(path, shapes):
    import onnx

    inputs = [value for value in onnx.load(path).graph.input if value.name in shapes]
    sizes = {
        (dim.dim_param, size)
        for value in inputs
        for dim, size in zip(value.type.tensor_type.shape.dim, shapes[value.name], strict=True)
    }
    names = [name for name, _ in sizes]
    return {name: size for name, size in sizes if name and names.count(name) == 1}
