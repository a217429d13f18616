"""From ONNX as it was exported to the clean form that the later stages expect."""
