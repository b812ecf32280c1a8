"""The torch.compile backend: from PyTorch's graph of ATen operators to native programs."""
