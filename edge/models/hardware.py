"""The device that PyTorch runs on, and the float type that is quickest there."""

import torch

from edge.runtime.errors import EdgeError
from edge.runtime.gpu import require_gpu


def torch_device(index: int) -> torch.device:
    """That GPU. On a machine with none, the default index means the CPU."""
    if not torch.cuda.is_available():
        if index:
            raise EdgeError(f"PyTorch sees no GPU, so it cannot use --device {index}; leave that out")
        return torch.device("cpu")
    require_gpu(index)
    return torch.device("cuda", index)


def quick_dtype(device: torch.device) -> torch.dtype:
    """BF16 where the hardware has it, and FP32 elsewhere."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=quick_dtype(device) == torch.bfloat16)
