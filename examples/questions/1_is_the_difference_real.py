"""INT8 scored a little above FP32, and the DLA far below. Is either real?"""

import numpy as np
from common import halfstep, workspace

with workspace():
    halfstep("build lenet.onnx -o int8.onnx --precision int8 --calib calib.npz --scheme tensorrt", show=False)
    halfstep("run int8.onnx --input digits.npz -o device.npz --batch 32", show=False)

    # Stand in for a faulty device: the last two slots of each batch of 32 still hold the batch before.
    rows = np.load("device.npz")["probabilities"]
    stale = np.array([row for row in range(32, len(rows)) if row % 32 >= 30])
    rows[stale] = rows[stale - 32]
    np.savez("device.npz", probabilities=rows)

    halfstep("eval lenet.onnx int8.onnx device.npz --data digits.npz --batch 32")
