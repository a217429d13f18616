"""Why is my INT8 transformer no faster than FP16?"""

import numpy as np
import onnx
from common import halfstep, sized, transformer, workspace

with workspace():
    width, tokens = sized(512, 32), sized(128, 8)
    onnx.save(transformer(sized(4, 1), width, tokens), "model.onnx")
    np.savez("tokens.npz", x0=np.random.default_rng(0).standard_normal((8, tokens, width), np.float32))
    int8 = "--precision int8 --calib tokens.npz"
    halfstep("build model.onnx -o fp16.onnx --precision fp16", show=False)
    # Stand in for a builder that leaves the widest layers in float.
    halfstep(f"build model.onnx -o partly.onnx {int8} --layer-precision 'mlp*=fp16'", show=False)
    halfstep(f"build model.onnx -o int8.onnx {int8}", show=False)
    halfstep(f"bench fp16.onnx partly.onnx int8.onnx --rounds {sized(30, 6)} --verbose")
