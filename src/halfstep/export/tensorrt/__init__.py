"""An engine in the forms that TensorRT takes."""
