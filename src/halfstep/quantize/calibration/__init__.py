"""What samples show about the ranges of tensors."""
