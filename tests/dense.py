"""Dense answers, built without curvrl."""

import torch
from torch.func import functional_call


def spd_matrix(eigenvalues):
    rotation = torch.linalg.qr(torch.randn(len(eigenvalues), len(eigenvalues))).Q
    return rotation @ torch.diag(torch.as_tensor(eigenvalues, dtype=rotation.dtype)) @ rotation.T


def as_matrix(operator, size):
    return torch.stack([operator(column) for column in torch.eye(size)])


def flat_parameters(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def call_at(model, flat, *inputs):
    named = dict(model.named_parameters())
    parts = flat.split([own.numel() for own in named.values()])
    values = {name: part.view_as(named[name]) for name, part in zip(named, parts, strict=True)}
    return functional_call(model, values, inputs)


def gauss_newton(model, inputs, loss_of, flat=None):
    """`Jᵀ H J`, from the whole Jacobian and the whole Hessian in the outputs."""
    flat = flat_parameters(model) if flat is None else flat
    outputs = call_at(model, flat, inputs).detach()
    jacobian = torch.autograd.functional.jacobian(lambda at: call_at(model, at, inputs).flatten(), flat)
    hessian = torch.autograd.functional.hessian(lambda own: loss_of(own.view_as(outputs)), outputs.flatten())
    return jacobian.T @ hessian @ jacobian


def shrinkage(matrix, n):
    """Equation 23 of Chen et al. (2010)."""
    p = len(matrix)
    trace = matrix.trace()
    squares = (matrix @ matrix).trace()
    return min(1.0, float(((1 - 2 / p) * squares + trace**2) / ((n + 1 - 2 / p) * (squares - trace**2 / p))))


def cosine(a, b):
    return float(torch.cosine_similarity(a.double() / a.abs().max(), b.double() / b.abs().max(), dim=0))
