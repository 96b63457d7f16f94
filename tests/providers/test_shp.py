import dense
import pytest
import torch
from driving import linearised
from gymnasium.spaces import Box
from stable_baselines3.common.policies import ActorCriticPolicy

from curvrl.agents.policy.policy import Policy
from curvrl.providers import SHP


def settled_stats(policy, observations):
    """SHP's last stats on this policy's Fisher matrix, and that matrix's top eigenvalue."""
    provider = SHP()
    for _ in range(8):
        linearisation = linearised(Policy(policy, policy.observation_space, policy.action_space, False), observations)
        gradient = linearisation.vjp((torch.randn(len(observations), 3) / len(observations), torch.zeros(3)))
        stats = provider.direction(gradient, linearisation.fisher).stats
    return stats, float(torch.linalg.eigvalsh(dense.as_matrix(linearisation.fisher, len(gradient)))[-1])


@pytest.mark.parametrize("seed", range(3))
def test_h_max_settles_near_the_dense_value_and_the_rate_follows_the_scale(seed):
    torch.manual_seed(seed)
    policy = ActorCriticPolicy(Box(-9, 9, (6,)), Box(-1, 1, (3,)), lambda _: 0, [12, 12], ortho_init=False)
    observations = torch.randn(1024, 6)
    rates = []
    for log_std in (0.0, -1.5):  # this multiplies the Fisher matrix of the means by e³
        policy.log_std.data.fill_(log_std)
        stats, top_eigenvalue = settled_stats(policy, observations)
        assert top_eigenvalue / 1.5 < stats["h_max"] < 1.5 * top_eigenvalue
        rates.append(stats["rate"])
    assert 10 < rates[0] / rates[1] < 40


def test_shp_does_not_diverge_after_a_jump_in_curvature():
    policy = ActorCriticPolicy(Box(-9, 9, (6,)), Box(-1, 1, (3,)), lambda _: 0, [12], ortho_init=False)
    provider = SHP()
    observations = torch.randn(512, 6)
    for log_std in (0.0, -4.0):
        policy.log_std.data.fill_(log_std)
        fisher = linearised(Policy(policy, policy.observation_space, policy.action_space, False), observations).fisher
        gradient = fisher(torch.randn_like(fisher.params))
        vector = provider.direction(gradient, fisher).vector
        assert (fisher(vector) + 0.1 * vector - gradient).norm() < 0.2 * gradient.norm()
