import dense
import torch
from torch import nn

from curvrl.curvature.gauss_newton import Batch, ForwardPass, GaussNewton
from curvrl.curvature.layout import Layout
from curvrl.curvature.rescaled import Rescaled


def test_is_the_matrix_in_the_new_units_at_any_point_and_in_parts(float64):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    inputs = torch.randn(12, 3)
    params = dense.flat_parameters(model)
    rows = torch.tensor([0.1, 7.0])
    scale = torch.cat([torch.ones(16), rows.repeat_interleave(4), rows])

    def batch(rows):
        def forward():
            return ForwardPass((model(inputs[rows]),), lambda: lambda moved: (moved[0] / len(rows),))

        return Batch(Layout(model, model.parameters()), len(rows), forward, True, lambda some: batch(rows[some]))

    inner = GaussNewton(batch(torch.arange(12)), params)
    rescaled = Rescaled(inner, scale)

    def expected(at):
        return scale.outer(scale) * dense.gauss_newton(model, inputs, lambda out: out.square().sum() / 24, at)

    torch.testing.assert_close(rescaled.params * scale, params)
    torch.testing.assert_close(dense.as_matrix(rescaled, 26), expected(params))
    other = torch.randn(26)
    torch.testing.assert_close(dense.as_matrix(rescaled.at(other), 26), expected(other * scale))
    parts = [dense.as_matrix(part, 26) for part in rescaled.minibatches(4)]
    assert len(parts) == 3
    torch.testing.assert_close(sum(parts) / 3, expected(params))
