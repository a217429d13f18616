"""The DLA's layer rules and stated models of its arithmetic, run on the CPU. See docs/coming-from-tensorrt.md."""
