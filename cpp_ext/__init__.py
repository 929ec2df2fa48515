"""CUDA C++ kernels behind a C interface. `library` calls them with no torch, and `ops` from PyTorch."""
