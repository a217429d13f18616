"""A narrow build's check of itself against FP32."""
