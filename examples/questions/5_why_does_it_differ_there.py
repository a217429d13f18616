"""Why does the same model score worse on another machine, and will my engine load there?"""

import os

from common import halfstep, workspace

with workspace():
    halfstep("build lenet.onnx -o int8.onnx --precision int8 --calib calib.npz --scheme tensorrt", show=False)

    os.environ["HALFSTEP_ISA"] = "generic"  # Stand in for an older processor.
    halfstep("verify int8.onnx")
    del os.environ["HALFSTEP_ISA"]

    # Stand in for a device that computes wrongly: one whose sums have only 16 bits.
    faulty = "--device-b dla-sim --dla-arithmetic int16-accumulator"
    halfstep(f"repro int8.onnx int8.onnx --data digits.npz {faulty} --scramble -o repro")
