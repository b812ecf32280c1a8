"""The operators as PyTorch's own: with gradients, shape functions and autocast rules."""
