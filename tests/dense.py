"""Reference results from dense matrices, computed without curvrl."""

import torch
from torch.func import functional_call


def spd_matrix(eigenvalues):
    """A random symmetric matrix with these eigenvalues."""
    rotation = torch.linalg.qr(torch.randn(len(eigenvalues), len(eigenvalues))).Q
    return rotation @ torch.diag(torch.as_tensor(eigenvalues, dtype=rotation.dtype)) @ rotation.T


def as_matrix(operator, size):
    return torch.stack([operator(column) for column in torch.eye(size)])


def flat_parameters(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def call_at(model, flat, *inputs):
    """The model's outputs at the flat parameters `flat`."""
    named = dict(model.named_parameters())
    parts = flat.split([parameter.numel() for parameter in named.values()])
    values = {name: part.view_as(named[name]) for name, part in zip(named, parts, strict=True)}
    return functional_call(model, values, inputs)


def gauss_newton(model, inputs, loss_of, flat=None):
    """`Jᵀ H J`, from the whole Jacobian and the whole Hessian in the outputs."""
    flat = flat_parameters(model) if flat is None else flat
    outputs = call_at(model, flat, inputs).detach()
    jacobian = torch.autograd.functional.jacobian(lambda params: call_at(model, params, inputs).flatten(), flat)
    hessian = torch.autograd.functional.hessian(
        lambda flat_outputs: loss_of(flat_outputs.view_as(outputs)), outputs.flatten()
    )
    return jacobian.T @ hessian @ jacobian


def shrinkage(matrix, n):
    """Equation 23 of Chen et al. (2010)."""
    p = len(matrix)
    trace = matrix.trace()
    squares = (matrix @ matrix).trace()
    return min(1.0, float(((1 - 2 / p) * squares + trace**2) / ((n + 1 - 2 / p) * (squares - trace**2 / p))))


def cosine(a, b):
    return float(torch.cosine_similarity(a.double() / a.abs().max(), b.double() / b.abs().max(), dim=0))
