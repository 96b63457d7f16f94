import copy
import pickle
from functools import partial

import dense
import pytest
import torch
from driving import linearised
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from toy_envs import Echo

from curvrl.agents.policy.policy import Policy
from curvrl.curvature import MatrixCurvature
from curvrl.linalg.kronecker import averaged_spectrum, kronecker_solver, trace_damped
from curvrl.optim import NaturalGradient
from curvrl.providers import KFAC


def as_matrix(spectrum):
    basis = spectrum["basis"]
    rest = spectrum["rest"]
    return basis @ torch.diag(spectrum["values"] - rest) @ basis.T + rest * torch.eye(len(basis))


@pytest.mark.parametrize("ranks", [(4, 6), (2, 6), (4, 3), (2, 3)])
def test_kronecker_solve_matches_the_dense_product(float64, ranks):
    left, right = (
        trace_damped(averaged_spectrum(None, torch.randn(9, width), 0, rank, torch.Generator()), 0.2)
        for width, rank in zip((4, 6), ranks, strict=True)
    )
    b = torch.randn(4, 6)
    solved = kronecker_solver(left, right, 0.3)(b)
    assert_close(as_matrix(left) @ solved @ as_matrix(right) + 0.3 * solved, b)


@pytest.mark.parametrize("rank", [2, 8])
def test_an_average_keeps_the_leading_directions_and_the_trace(float64, rank):
    old, new = torch.randn(2, 50, 8) * torch.tensor([30, 20, 1, 1, 1, 1, 1, 1])
    spectrum = averaged_spectrum(None, old, 0.8, rank, torch.Generator())
    mixed = as_matrix(averaged_spectrum(spectrum, new, 0.8, rank, torch.Generator()))
    expected = 0.8 * old.T @ old + 0.2 * new.T @ new
    assert_close(mixed.trace(), expected.trace())
    assert (mixed - expected).norm() < (1e-12 if rank == 8 else 2e-3) * expected.norm()


def test_an_explicit_matrix_is_solved_exactly_and_refresh_intervals_grow(float64):
    matrix = dense.spd_matrix([1, 3, 9])
    gradient = torch.randn(3)
    provider = KFAC(refresh_every=10)
    refresh_steps = []

    class RecordingCurvature(MatrixCurvature):
        def factors(self, samples, generator):
            refresh_steps.append(step)
            return super().factors(samples, generator)

    for step in range(25):
        provider.damping = 1 + step
        vector = provider.direction(gradient, RecordingCurvature(matrix, gradient, 1)).vector
        assert_close(matrix @ vector + provider.damping * vector, gradient)
    assert refresh_steps == [0, 1, 2, 4, 8, 10, 20]
    assert pickle.loads(pickle.dumps(provider)).state_dict()["step"] == 25


def test_compiled_and_autograd_fisher_operators_give_the_same_direction():
    policy = ActorCriticPolicy(Echo().observation_space, Echo().action_space, lambda _: 0, [5], ortho_init=False)
    hooked = copy.deepcopy(policy)
    observations = torch.randn(2000, 2)
    hooked.action_net.register_forward_hook(lambda *_: None)
    fishers = [
        linearised(Policy(network, network.observation_space, network.action_space, False), observations).fisher
        for network in (policy, hooked)
    ]
    assert type(fishers[0]) is not type(fishers[1])
    gradient = torch.randn_like(fishers[0].params)
    assert dense.cosine(*(KFAC().direction(gradient, fisher).vector for fisher in fishers)) > 0.98


def test_loss_falls_steadily_for_a_head_first_used_between_refreshes():
    trunk = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
    heads = nn.ModuleList([nn.Linear(8, 2), nn.Linear(8, 2)])
    optimizer = NaturalGradient(nn.ModuleList([trunk, heads]), "kfac", 0.01)
    inputs = torch.randn(100, 4)

    def closure(task):
        logits = heads[task](trunk(inputs))
        return cross_entropy(logits, (inputs[:, task] > 0).long()), logits

    losses = [optimizer.step(partial(closure, task)) for task in [0] * 10 + [1] * 10]
    assert losses[10:] == sorted(losses[10:], reverse=True) and losses[-1] < 0.7 * losses[10]
