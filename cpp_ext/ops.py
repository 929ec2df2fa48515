"""The operators for PyTorch. On a GPU they launch the kernels, and on a CPU they run the references."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edge.cpp_ext import reference
from edge.cpp_ext.library import View, attention_shape, load_library, relation_shape, type_code


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    threshold: float = -math.inf,
    scale: float | None = None,
) -> Tensor:
    """See `reference.sparse_attention`. `scale` is `1 / sqrt(D)` by default."""
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
    return attention_op(query, key, value, mask, threshold, scale)


def relation_pooling(projections: Tensor, bias: Tensor) -> Tensor:
    """See `reference.relation_pooling`."""
    return relation_op(projections, bias)


def view_of(tensor: Tensor) -> View:
    return View(tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), _type_name(tensor))


@torch.library.custom_op("edge::sparse_attention", mutates_args=())
def attention_op(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, threshold: float, scale: float
) -> Tensor:
    out = _attention_result(query, key, value, mask, threshold, scale)
    if not query.is_cuda:
        return out.copy_(
            reference.sparse_attention(query.float(), key.float(), value.float(), mask, threshold, scale)
        )
    tensors = [tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in (query, key, value)]
    masks = [] if mask is None else [mask]
    return _launch(load_library().sparse_attention, tensors + masks, out, threshold=threshold, scale=scale)


@torch.library.custom_op("edge::relation_pooling", mutates_args=())
def relation_op(projections: Tensor, bias: Tensor) -> Tensor:
    out = _relation_result(projections, bias)
    if not projections.is_cuda:
        return out.copy_(reference.relation_pooling(projections.float(), bias.float()))
    return _launch(load_library().relation_pooling, [projections.contiguous(), bias.contiguous()], out)


def _attention_result(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, threshold: float, scale: float
) -> Tensor:
    _check_operands([query, key, value], mask)
    return query.new_empty(
        attention_shape(query.shape, key.shape, value.shape, None if mask is None else mask.shape)
    )


def _relation_result(projections: Tensor, bias: Tensor) -> Tensor:
    _check_operands([projections, bias])
    return bias.new_empty(relation_shape(projections.shape, bias.shape))


def _check_operands(tensors: list[Tensor], mask: Tensor | None = None) -> None:
    type_code(*map(_type_name, tensors))
    if mask is not None and mask.dtype != torch.bool:
        raise TypeError(f"the mask must be bool, not {_type_name(mask)}")
    devices = {str(tensor.device) for tensor in (*tensors, mask) if tensor is not None}
    if len(devices) > 1:
        raise ValueError(f"the tensors must be on one device, not on {' and '.join(sorted(devices))}")


def _launch(kernel: Callable[..., None], inputs: list[Tensor], out: Tensor, **attributes: float) -> Tensor:
    with torch.cuda.device(out.device):
        kernel(
            *map(view_of, inputs),
            out=view_of(out),
            stream=torch.cuda.current_stream().cuda_stream,
            **attributes,
        )
    return out


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _register(op: Any, result: Callable[..., Tensor], definition: Callable[..., Tensor], floats: int) -> None:
    """The backward pass runs the definition again in FP32. The first `floats` arguments get gradients."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[: floats + 1])  # Any mask follows them.
        ctx.attributes = inputs[floats + 1 :]

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors, rest = ctx.saved_tensors[:floats], (*ctx.saved_tensors[floats:], *ctx.attributes)
        pull_back = torch.func.vjp(lambda *xs: definition(*(x.float() for x in xs), *rest), *tensors)[1]
        return *pull_back(gradient.float()), *[None] * len(rest)

    op.register_fake(result)
    op.register_autograd(backward, setup_context=save)


_register(attention_op, _attention_result, reference.sparse_attention, floats=3)
_register(relation_op, _relation_result, reference.relation_pooling, floats=2)
