import dense
import numpy as np
import pytest
import torch
import toy_envs
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from curvrl.agents import TRPO
from curvrl.envs import make_vec_env
from curvrl.errors import TrainingError


class Watching(BaseCallback):
    """Looks at single steps, and so makes the agent collect them one by one."""

    def __init__(self):
        super().__init__()
        self.rewards = []

    def _on_step(self):
        self.rewards.append(self.locals["rewards"].copy())
        return True


PATHS = pytest.mark.parametrize("callback", [lambda: None, Watching], ids=["whole rollouts", "step by step"])


def test_both_paths_collect_the_same_samples_and_make_the_same_update(monkeypatch):
    class WithTheSameNoise(Watching):
        def _on_rollout_start(self):
            rows = iter(torch.tensor(self.model._random("noise").standard_normal((32, 3, 1))).float())
            monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda own: own.loc + own.scale * next(rows))

    agents = []
    for callback in (None, WithTheSameNoise()):
        raw = make_vec_env("Pendulum-v1", 3, 0, workers=1, env_kwargs={"max_episode_steps": 10})
        env = VecNormalize(raw, training=False)
        env.obs_rms.mean[:], env.obs_rms.var[:], env.ret_rms.var = 0.2, 3.0, 40.0
        agent = TRPO("MlpPolicy", env, n_steps=32, cg_max_steps=4, seed=0)
        agents.append(agent.learn(96, callback))
    for field in ("observations", "actions", "rewards", "values", "log_probs", "advantages", "episode_starts"):
        np.testing.assert_allclose(*(getattr(agent.rollout_buffer, field) for agent in agents), atol=1e-4)
    torch.testing.assert_close(*(dense.flat_parameters(agent.policy) for agent in agents), atol=1e-3, rtol=0)
    assert len(agents[0].ep_info_buffer) == len(agents[1].ep_info_buffer) == 9


def test_the_normaliser_catches_up_with_every_sample():
    statistics = []
    for callback in (None, Watching()):
        env = VecNormalize(make_vec_env(toy_envs.Clock, 2, workers=1))
        TRPO("MlpPolicy", env, n_steps=9).learn(54, callback)
        statistics.append([np.hstack([own.mean, own.var, own.count]) for own in (env.obs_rms, env.ret_rms)])
    np.testing.assert_allclose(*statistics, rtol=1e-6)


@PATHS
def test_the_noise_has_the_policys_spread_and_no_memory(callback):
    env = make_vec_env(toy_envs.Clock, 50, workers=1)
    agent = TRPO("MlpPolicy", env, n_steps=100, policy_kwargs={"log_std_init": 1.0}, seed=0)
    agent.collect_rollouts(env, agent._setup_learn(1, callback())[1], agent.rollout_buffer, 100)
    actions = agent.rollout_buffer.actions[..., 0]
    assert actions.std() == pytest.approx(np.e, rel=0.05)
    assert np.corrcoef(actions[1:].ravel(), actions[:-1].ravel())[0, 1] == pytest.approx(0, abs=0.04)


@PATHS
@pytest.mark.parametrize("ending", ["truncated", "terminated"])
def test_only_a_time_limit_is_bootstrapped(callback, ending):
    env = make_vec_env(toy_envs.Clock, workers=1, env_kwargs={"ending": ending})
    agent = TRPO("MlpPolicy", env, n_steps=8, gamma=0.9, n_critic_updates=0, seed=0).learn(8, callback())
    future = 0.9 * agent.policy.predict_values(torch.tensor([[4.0]])).item() * (ending == "truncated")
    np.testing.assert_allclose(agent.rollout_buffer.rewards.ravel(), [1, 1, 1, 1 + future] * 2, rtol=1e-5)


@PATHS
def test_halfway_the_horizon_is_the_geometric_mean_of_its_ends(callback):
    env = make_vec_env(toy_envs.Clock, workers=1, env_kwargs={"ending": "truncated"})
    agent = TRPO("MlpPolicy", env, n_steps=4, gamma=0.5, final_gamma=0.98, gae_lambda=1, n_critic_updates=0, seed=0)
    agent.learn(8, callback())
    future = agent.policy.predict_values(torch.tensor([[4.0]])).item()
    assert agent.rollout_buffer.returns[0, 0] == pytest.approx(1 + 0.9 + 0.9**2 + 0.9**3 + 0.9**4 * future, rel=1e-5)


@pytest.mark.parametrize("fault", ["reward", "observation"])
@pytest.mark.parametrize("ours", [True, False], ids=["our vector environment", "sb3's"])
def test_a_nan_from_the_environment_is_named(fault, ours):
    def make():
        return toy_envs.Clock(fault=fault, fail_at=20)

    agent = TRPO("MlpPolicy", make_vec_env(make, workers=1) if ours else DummyVecEnv([make]), n_steps=8)
    with pytest.raises(TrainingError, match=f"NaN {fault}"):
        agent.learn(80)
    assert dense.flat_parameters(agent.policy).isfinite().all()


def test_no_callback_is_skipped(tmp_path):
    def train(callback):
        TRPO("MlpPolicy", make_vec_env(toy_envs.Clock, 2, workers=1), n_steps=8).learn(48, callback)
        return callback

    assert len(train(Watching()).rewards) == 24
    train(CheckpointCallback(10, tmp_path, "at"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["at_20_steps.zip", "at_40_steps.zip"]
    evaluation = EvalCallback(make_vec_env(toy_envs.Clock, workers=1), eval_freq=5, log_path=tmp_path, verbose=0)
    assert train(evaluation).evaluations_timesteps == [10, 20, 30, 40]


def test_results_do_not_depend_on_the_number_of_workers():
    weights = []
    for workers in (1, 3):
        env = VecNormalize(make_vec_env("HopperBulletEnv-v0", 4, 0, workers=workers))
        weights.append(dense.flat_parameters(TRPO("MlpPolicy", env, n_steps=32, seed=0).learn(512).policy))
        env.close()
    assert torch.equal(*weights)


@pytest.mark.parametrize("steps", [32, 64], ids=["step by step", "whole"])
def test_normalised_integers_are_stored_as_the_policy_saw_them(steps):
    env = VecNormalize(make_vec_env("toy_envs:Echo-v0", 4, workers=1, env_kwargs={"observations": "counts"}))
    stored = TRPO("MlpPolicy", env, n_steps=8, seed=0).learn(steps).rollout_buffer.observations
    assert stored.min() < -0.5 and 0.5 < stored.max() < 3


def test_a_robot_can_be_given_by_its_id():
    assert TRPO("MlpPolicy", "HopperBulletEnv-v0", n_steps=8).learn(8).observation_space.shape == (15,)
