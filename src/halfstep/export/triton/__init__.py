"""An engine as a model of Triton Inference Server: the folder, and the code that the server runs."""
