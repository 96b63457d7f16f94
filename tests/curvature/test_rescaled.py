import dense
import torch
from torch import nn

from curvrl.curvature.gauss_newton import Batch, ForwardPass, GaussNewton
from curvrl.curvature.layout import Layout
from curvrl.curvature.rescaled import Rescaled


def test_rescaled_curvature_matches_the_dense_matrix_at_any_parameters_and_in_minibatches(float64):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    inputs = torch.randn(12, 3)
    params = dense.flat_parameters(model)
    row_scales = torch.tensor([0.1, 7.0])
    scale = torch.cat([torch.ones(16), row_scales.repeat_interleave(4), row_scales])

    def batch(rows):
        def forward():
            return ForwardPass((model(inputs[rows]),), lambda: lambda tangents: (tangents[0] / len(rows),))

        return Batch(Layout(model, model.parameters()), len(rows), forward, True, lambda indices: batch(rows[indices]))

    inner = GaussNewton(batch(torch.arange(12)), params)
    rescaled = Rescaled(inner, scale)

    def expected(at_params):
        return scale.outer(scale) * dense.gauss_newton(model, inputs, lambda out: out.square().sum() / 24, at_params)

    torch.testing.assert_close(rescaled.params * scale, params)
    torch.testing.assert_close(dense.as_matrix(rescaled, 26), expected(params))
    other_params = torch.randn(26)
    torch.testing.assert_close(dense.as_matrix(rescaled.at(other_params), 26), expected(other_params * scale))
    parts = [dense.as_matrix(part, 26) for part in rescaled.minibatches(4)]
    assert len(parts) == 3
    torch.testing.assert_close(sum(parts) / 3, expected(params))
