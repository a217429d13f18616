"""What a graph is lowered to: tensors, expressions, the kinds of layer, and their fusion."""
