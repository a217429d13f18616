"""Why does the DLA drift from the GPU over ten INT8 layers? The CPU gives the same INT8 bytes as a GPU."""

import numpy as np
import onnx
from common import halfstep, sized, ten_convolutions, workspace

with workspace():
    size, rng = sized(512, 16), np.random.default_rng(1)
    onnx.save(ten_convolutions(size), "ten.onnx")
    np.savez("noise.npz", x0=rng.standard_normal((20, 4, size, size), np.float32))
    np.savez("input.npz", x0=rng.standard_normal((1, 4, size, size), np.float32))
    halfstep(
        "build ten.onnx -o int8.onnx --precision int8 --calib noise.npz --calibrator entropy --device dla-sim",
        show=False,
    )
    halfstep("diff int8.onnx int8.onnx --data input.npz --device-a cpu --device-b dla-sim --fp32-model ten.onnx")
