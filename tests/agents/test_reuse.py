"""Reuse of earlier rollouts in the update, checked against SB3's advantages and against explicit sums."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from driving import PATHS, AtRolloutEnd, collect, estimate, linearised
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecNormalize
from torch.testing import assert_close
from toy_envs import ACTION_SPACES, Clock, Echo
from toy_providers import Spy

from curvrl.agents import TRPO
from curvrl.envs import make_vec_env

STEPS = 12
N_ENVS = 3


class LongEcho(gym.Wrapper):
    """Lengthens `Echo`'s episodes: each step terminates with probability 0.1 and truncates with probability 0.1."""

    def step(self, action):
        observation, reward, _, _, info = self.env.step(action)
        return observation, reward, self.np_random.random() < 0.1, self.np_random.random() < 0.1, info


def make_agent(actions="box", observations="vector", **settings):
    env = make_vec_env(lambda: LongEcho(Echo(actions, observations)), N_ENVS, 0, workers=1)
    policy = {"vector": "MlpPolicy", "dict": "MultiInputPolicy", "image": "CnnPolicy"}[observations]
    return TRPO(policy, env, n_steps=STEPS, seed=0, **{"preset": "plain", "reused_rollouts": 1, **settings})


@pytest.mark.parametrize(
    "actions, observations", [*((actions, "vector") for actions in ACTION_SPACES), ("box", "dict"), ("box", "image")]
)
def test_an_unchanged_policy_gives_sb3s_advantages(actions, observations):
    agent = make_agent(actions, observations)
    buffer = collect(agent)
    last_values = agent.policy.predict_values(agent.policy.obs_to_tensor(agent._last_obs)[0]).detach()
    buffer.compute_returns_and_advantage(last_values, agent._last_episode_starts)
    collect(agent)
    np.testing.assert_allclose(estimate(agent, 1)[0].advantages, buffer.advantages, atol=1e-4)
    assert "train/skip_reason" not in agent.learn(2 * STEPS * N_ENVS).logger.name_to_value


@PATHS
@pytest.mark.parametrize("has_vec_normalize", [False, True], ids=["our normaliser", "VecNormalize"])
def test_an_earlier_rollout_is_evaluated_with_the_current_statistics_and_critic(has_vec_normalize, callback):
    env = make_vec_env(Clock, workers=1)
    env = VecNormalize(env, gamma=0.9) if has_vec_normalize else env
    agent = TRPO("MlpPolicy", env, gradient="score", n_steps=4, gamma=0.9, gae_lambda=0, reused_rollouts=1, seed=0)
    for _ in range(2):
        collect(agent, callback())
        agent.train()
    if has_vec_normalize:
        env.obs_rms.mean[:] = 1
        env.obs_rms.var[:] = 4
        env.ret_rms.var = 25
    else:
        agent.trainer.policy.normaliser.mean[:] = 1
        agent.trainer.policy.normaliser.var[:] = 4
    standardised = (torch.arange(5.0)[:, None] - 1) / 2  # the episode's observations, including the final one
    values = agent.policy.value_net(agent.policy.mlp_extractor.forward_critic(standardised)).detach().flatten()
    reward = 0.2 if has_vec_normalize else 1
    assert_close(torch.tensor(estimate(agent, 1)[0].advantages[:, 0]), reward + 0.9 * values[1:] - values[:-1])


def test_the_gradient_is_that_of_both_rollouts_and_the_fisher_that_of_the_newest():
    agent = make_agent(provider=Spy(), normalize_advantage=False, target_kl=0.5, n_critic_updates=0)
    old = collect(agent)
    agent.train()
    new = collect(agent)
    policy = agent.policy
    obs = torch.tensor(np.concatenate([old.observations, new.observations])).flatten(0, 1)
    actions = torch.tensor(np.concatenate([old.actions, new.actions])).flatten(0, 1)
    values, log_probs, _ = policy.evaluate_actions(obs, actions)
    values = values.detach().numpy().reshape(-1, N_ENVS)
    ratios = np.exp(log_probs.detach().numpy().reshape(-1, N_ENVS)[:STEPS] - old.log_probs)
    assert ratios.min() < 0.7 and ratios.max() > 2

    not_done = 1 - np.concatenate([old.episode_starts, new.episode_starts])[1:]
    advantages = np.zeros((STEPS, N_ENVS))
    for first in range(STEPS):
        for last in range(first, STEPS):
            td_error = old.rewards[last] + agent.gamma * not_done[last] * values[last + 1] - values[last]
            traces = agent.gamma * agent.gae_lambda * not_done[first:last] * ratios[first + 1 : last + 1].clip(max=1)
            advantages[first] += traces.prod(0) * td_error
    weights = np.concatenate([ratios.clip(max=2), np.ones_like(ratios)])
    weighted = np.concatenate([advantages, new.advantages]) * weights / weights.sum()
    newest = linearised(agent.trainer.policy, obs[STEPS * N_ENVS :])
    parts = torch.autograd.grad(
        log_probs @ torch.tensor(weighted).float().flatten(), linearised(agent.trainer.policy, obs).layout.parameters
    )
    expected = torch.cat([part.flatten() for part in parts])
    product = newest.fisher(expected)

    agent.train()
    assert_close(agent.provider.gradient, expected, atol=1e-5, rtol=1e-4)
    assert_close(agent.provider.curvature(expected), product, atol=1e-5, rtol=1e-4)


def test_only_the_last_rollouts_are_kept():
    agent = make_agent(reused_rollouts=2)
    actions = [collect(agent).actions.ravel() for _ in range(5)]
    buffer = agent.trainer.buffer
    np.testing.assert_array_equal([buffer.read("actions", rows).ravel() for rows in buffer.recent], actions[2:])
    assert buffer.capacity < 6 * STEPS * N_ENVS


@pytest.mark.parametrize(("new_env", "reset", "n_rollouts"), [(False, False, 3), (False, True, 1), (True, False, 1)])
def test_a_new_run_or_environment_reuses_nothing(new_env, reset, n_rollouts):
    agent = TRPO("MlpPolicy", "Pendulum-v1", n_steps=8, reused_rollouts=3).learn(16)
    if new_env:
        agent.set_env(gym.make("Pendulum-v1", g=1))
    assert len(agent.learn(8, reset_num_timesteps=reset).trainer.buffer.recent) == n_rollouts


def test_advantages_that_a_callback_sets_are_the_only_ones_used():
    agent = make_agent(provider=Spy(), reused_rollouts=3)
    agent.learn(3 * STEPS * N_ENVS, AtRolloutEnd(lambda callback: callback.locals["rollout_buffer"].advantages.fill(0)))
    assert not agent.provider.gradient.any()


def test_a_buffer_subclass_decides_the_rewards():
    class Generous(RolloutBuffer):
        def add(self, observation, action, reward, *rest):
            super().add(observation, action, reward + 6, *rest)

    agent = TRPO("MlpPolicy", Clock("terminated"), n_steps=4, gamma=0, normalize=False, rollout_buffer_class=Generous)
    assert collect(agent).returns.ravel() == pytest.approx([7] * 4)


@pytest.mark.parametrize("needs_each_step", [False, True])
def test_a_callback_can_compute_the_advantages_again_and_edit_the_samples(needs_each_step):
    def recompute_and_edit(callback):
        buffer = callback.locals["rollout_buffer"]
        before = buffer.advantages.copy()
        buffer.compute_returns_and_advantage(callback.locals["values"], callback.locals["dones"])
        np.testing.assert_allclose(buffer.advantages, before, atol=1e-5)
        buffer.observations[:] = 0
        next(buffer.get(None))  # SB3's get() reorders the buffer in place

    agent = make_agent(reused_rollouts=0).learn(1, AtRolloutEnd(recompute_and_edit, needs_each_step))
    stored = agent.trainer.buffer
    assert not stored.read("observations", stored.recent[-1]).any()
    np.testing.assert_array_equal(
        stored.read("actions", stored.recent[-1]).swapaxes(0, 1).reshape(-1, 2), agent.rollout_buffer.actions
    )


def test_a_buffer_subclass_decides_the_samples():
    class Negating(RolloutBuffer):
        def get(self, batch_size=None):
            return (batch._replace(advantages=-batch.advantages) for batch in super().get(batch_size))

    plain, negating = (
        make_agent(provider=Spy(), rollout_buffer_class=buffer_class).learn(1)
        for buffer_class in (RolloutBuffer, Negating)
    )
    assert_close(negating.provider.gradient, -plain.provider.gradient, atol=1e-5, rtol=1e-4)
