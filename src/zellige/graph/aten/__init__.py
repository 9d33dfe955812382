"""From PyTorch's ATen operators to graphs."""
