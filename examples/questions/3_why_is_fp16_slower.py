"""Why is FP16 slower than FP32 on a small net?"""

from common import halfstep, sized, workspace

with workspace():
    halfstep("build lenet.onnx -o fp16.onnx --precision fp16", show=False)
    halfstep(f"bench lenet.onnx fp16.onnx --rounds {sized(100, 6)}")
