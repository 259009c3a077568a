"""PyTorch's autograd on einstream."""

import numpy as np
import pytest
import torch

import einstream.torch


@pytest.mark.parametrize(
    "kinds", [("float64",) * 2, ("complex128",) * 2, ("float64", "complex128")]
)
def test_gradcheck(kinds):
    torch.manual_seed(0)
    a, b = (
        torch.randn(shape, dtype=getattr(torch, kind), requires_grad=True)
        for shape, kind in zip([(3, 3, 4), (4, 2)], kinds)
    )
    assert torch.autograd.gradcheck(lambda *own: einstream.torch.einsum("iik,kj->ji", *own), (a, b))


def test_a_file_beside_a_parameter(rng):
    data = rng.standard_normal((500, 400), "f4")
    np.save("data.npy", data)
    weights = torch.ones(400, requires_grad=True)
    einstream.torch.einsum("ik,k->", "data.npy", weights, alpha=2, memory="1MiB").backward()
    np.testing.assert_allclose(weights.grad, 2 * data.sum(axis=0), atol=1e-3)
