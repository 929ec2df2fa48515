"""The backends that run a model's own PyTorch modules, and their kernels."""
