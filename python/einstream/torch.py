"""`einsum` for PyTorch's autograd, and models with quantized layers."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

import einstream
from einstream._torch_layers import QuantizedLinear, load_model, quantize_model, save_model

__all__ = ["QuantizedLinear", "einsum", "load_model", "quantize_model", "save_model"]


def _tensor(result: Any) -> Any:
    array = np.asarray(result)
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class _Einsum(torch.autograd.Function):  # type: ignore[misc,unused-ignore]
    @staticmethod
    def forward(context: Any, expression: str, keywords: dict[str, Any], *operands: Any) -> Any:
        context.call = expression, keywords
        context.others = [None if torch.is_tensor(own) else own for own in operands]
        context.save_for_backward(*(own if torch.is_tensor(own) else None for own in operands))
        return _tensor(einstream.einsum(expression, *operands, **keywords))

    @staticmethod
    def backward(context: Any, cotangent: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("einstream has no second derivatives; use torch.einsum")
        (expression, keywords), tensors = context.call, context.saved_tensors
        operands = [other if own is None else own for own, other in zip(tensors, context.others)]
        gradients = einstream.vjp(expression, *operands, cotangent=cotangent, lazy=True)

        def computed(gradient: einstream.Tensor, operand: Any) -> Any:
            values = _tensor(gradient.compute(**keywords))
            return (values if operand.is_complex() else values.real).to(operand.dtype)

        wanted = zip(gradients, operands, context.needs_input_grad[2:])
        return None, None, *(computed(*own) if needed else None for *own, needed in wanted)


def einsum(expression: str, *operands: Any, **keywords: Any) -> Any:
    """As `einstream.einsum`, but the result is a PyTorch tensor, and gradients flow through it.

    An operand that needs no gradient may be anything that einstream takes, such as a file. The
    keywords for resources and accuracy apply to the backward pass too.
    """
    for name in keywords.keys() & {"out", "lazy", "beta", "dtype", "optimize"}:
        raise TypeError(f"{name}= has no place under autograd; use einstream.einsum")
    alpha = keywords.pop("alpha", 1)
    result = _Einsum.apply(expression, keywords, *operands)  # type: ignore[no-untyped-call,unused-ignore]
    return result if alpha == 1 else alpha * result
