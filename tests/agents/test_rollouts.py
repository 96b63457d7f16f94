"""Rollout collection on both paths: whole rollouts in the workers, and step by step."""

import dense
import numpy as np
import pytest
import torch
import toy_envs
from driving import PATHS, AtRolloutEnd, RecordRewards, collect
from scipy.stats import norm
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize
from torch import nn

from curvrl.agents import TRPO
from curvrl.envs import make_vec_env
from curvrl.envs.pool.actor import ACTIVATIONS
from curvrl.errors import TrainingError


def test_vec_normalize_ends_with_the_same_statistics_as_under_sb3():
    statistics = []
    for algorithm in (TRPO, A2C):
        env = VecNormalize(make_vec_env(toy_envs.Clock, 2, workers=1))
        algorithm("MlpPolicy", env, n_steps=9).learn(54)
        statistics.append([np.hstack([rms.mean, rms.var, rms.count]) for rms in (env.obs_rms, env.ret_rms)])
    np.testing.assert_allclose(*statistics, rtol=1e-6)


@PATHS
def test_the_policy_standardises_raw_observations_with_the_statistics_of_all_samples(callback):
    env = make_vec_env(toy_envs.Clock, 2, workers=1)
    agent = TRPO("MlpPolicy", env, gradient="score", n_steps=8).learn(48, callback())
    ages = torch.arange(4.0)[:, None]
    torch.testing.assert_close(agent.policy.extract_features(ages), (ages - 1.5) / 1.25**0.5)


@PATHS
@pytest.mark.parametrize("correlation", [0, 0.6])
def test_the_noise_has_the_policys_std_and_the_requested_correlation(correlation, callback):
    env = make_vec_env(toy_envs.Clock, 50, workers=1)
    agent = TRPO(
        "MlpPolicy",
        env,
        gradient="score",
        n_steps=100,
        log_std_init=0.2,
        noise_correlation=correlation,
        anneal=False,
        seed=0,
    )
    buffer = collect(agent, callback())
    actions = buffer.actions[..., 0]
    np.testing.assert_allclose(buffer.log_probs, norm.logpdf(actions, scale=np.exp(0.2)), atol=0.05)
    assert actions.std() == pytest.approx(np.exp(0.2), rel=0.05)
    assert np.corrcoef(actions[1:].ravel(), actions[:-1].ravel())[0, 1] == pytest.approx(correlation, abs=0.04)


@PATHS
@pytest.mark.parametrize("ending", ["truncated", "terminated"])
def test_only_a_time_limit_is_bootstrapped(callback, ending):
    env = make_vec_env(toy_envs.Clock, workers=1, env_kwargs={"ending": ending})
    agent = TRPO(
        "MlpPolicy", env, gradient="score", n_steps=8, gamma=0.9, n_critic_updates=0, normalize=False, seed=0
    ).learn(8, callback())
    final_value = agent.policy.predict_values(torch.tensor([[4.0]])).item()
    bootstrap = 0.9 * final_value if ending == "truncated" else 0.0
    np.testing.assert_allclose(agent.rollout_buffer.rewards.ravel(), [1, 1, 1, 1 + bootstrap] * 2, rtol=1e-5)


@PATHS
def test_halfway_through_a_run_the_horizon_is_the_geometric_mean_of_the_first_and_last(callback):
    env = make_vec_env(toy_envs.Clock, workers=1, env_kwargs={"ending": "truncated"})
    settings = {"gamma": 0.5, "final_gamma": 0.98, "gae_lambda": 1, "n_critic_updates": 0, "normalize": False}
    agent = TRPO("MlpPolicy", env, gradient="score", n_steps=4, seed=0, **settings)
    agent.learn(8, callback())
    final_value = agent.policy.predict_values(torch.tensor([[4.0]])).item()
    assert agent.rollout_buffer.returns[0, 0] == pytest.approx(
        1 + 0.9 + 0.9**2 + 0.9**3 + 0.9**4 * final_value, rel=1e-5
    )


@pytest.mark.parametrize("fault", ["reward", "observation"])
@pytest.mark.parametrize("ours", [True, False], ids=["our vector environment", "sb3's"])
def test_a_nan_from_the_environment_is_named_in_the_error(fault, ours):
    def make():
        return toy_envs.Clock(fault=fault, fail_at=20)

    agent = TRPO(
        "MlpPolicy", make_vec_env(make, workers=1) if ours else DummyVecEnv([make]), gradient="score", n_steps=8
    )
    with pytest.raises(TrainingError, match=f"NaN {fault}"):
        agent.learn(80)
    assert dense.flat_parameters(agent.policy).isfinite().all()


def test_no_callback_is_skipped(tmp_path):
    def train(callback):
        env = make_vec_env(toy_envs.Clock, 2, workers=1)
        agent = TRPO("MlpPolicy", env, gradient="score", n_steps=8).learn(48, callback)
        return callback, agent.collection.is_whole

    watching, is_whole = train(RecordRewards())
    assert len(watching.rewards) == 24 and not is_whole
    assert train(CheckpointCallback(10, tmp_path, "at"))[1]
    saved = {path.name: TRPO.load(path) for path in tmp_path.iterdir()}
    assert {name: agent.num_timesteps for name, agent in saved.items()} == {
        "at_20_steps.zip": 20,
        "at_40_steps.zip": 40,
    }
    evaluation, is_whole = train(EvalCallback(make_vec_env(toy_envs.Clock, workers=1), eval_freq=5, log_path=tmp_path))
    assert is_whole and evaluation.evaluations_timesteps == [10, 20, 30, 40]


@pytest.mark.parametrize("needs_each_step", [False, True])
def test_a_callback_reads_the_buffer_and_the_last_updates_loss(needs_each_step):
    def read(hook):
        buffer = hook.locals["rollout_buffer"]
        return hook.logger.name_to_value["train/value_loss"], np.mean((buffer.returns - buffer.values) ** 2)

    callback = AtRolloutEnd(read, needs_each_step)
    TRPO("MlpPolicy", make_vec_env(toy_envs.Clock, 2, workers=1), gradient="score", n_steps=8).learn(48, callback)
    logged, computed = zip(*callback.results, strict=True)
    assert logged[1:] == pytest.approx(computed[:-1]) and min(computed) > 0


@PATHS
def test_another_seed_gives_other_noise(callback):
    def noise(seed):
        agent = TRPO(
            "MlpPolicy",
            make_vec_env(toy_envs.Clock, 8, workers=1),
            gradient="score",
            n_steps=50,
            noise_correlation=0,
            seed=0,
        )
        agent.set_random_seed(seed)
        return collect(agent, callback()).actions.ravel()

    assert abs(np.corrcoef(noise(1), noise(2))[0, 1]) < 0.15
    np.testing.assert_array_equal(noise(1), noise(1))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_workers_copy_acts_as_the_policy_with_each_activation(name):
    settings = {"activation_fn": getattr(nn, name), "ortho_init": False}
    agent = TRPO("MlpPolicy", "Pendulum-v1", n_steps=16, n_critic_updates=0, policy_kwargs=settings).learn(16)
    observations = np.random.default_rng(0).normal(0, 3, (20, 3)).astype(np.float32)
    assert agent.collection.is_whole
    worker_actions = agent.trainer.policy.copy_actor().act(observations, None, np.zeros((20, 1), np.float32), None)[2]
    np.testing.assert_allclose(worker_actions, agent.predict(observations, deterministic=True)[0], atol=1e-5)


@pytest.mark.parametrize("actions", ["discrete", "multi-discrete", "multi-binary"])
def test_whole_rollouts_sample_discrete_actions_with_the_policys_probabilities(actions):
    env = make_vec_env(toy_envs.Echo, 20, 0, workers=1, env_kwargs={"actions": actions})
    agent = TRPO("MlpPolicy", env, gradient="score", n_steps=200, noise_correlation=0.4, anneal=False, seed=0)
    agent.policy.action_net.bias.data.normal_()
    sampled = agent.predict(np.zeros((8000, 2)))[0].reshape(8000, -1)
    collected = collect(agent).actions
    np.testing.assert_allclose(collected.mean((0, 1)), sampled.mean(0), atol=0.08)
    by_chance = np.mean((sampled[1:] == sampled[:-1]).all(-1))
    assert np.mean((collected[1:] == collected[:-1]).all(-1)) == pytest.approx(0.4 + 0.6 * by_chance, abs=0.04)


class OverridesValues(ActorCriticPolicy):
    """Overrides a method that does not affect the actions, so the workers can still run the actor."""

    def predict_values(self, observations):
        return super().predict_values(observations)


class OverridesDistribution(ActorCriticPolicy):
    """Changes the action distribution, so the workers cannot run the actor."""

    def _get_action_dist_from_latent(self, latent):
        return super()._get_action_dist_from_latent(2 * latent)


def test_the_agent_reports_once_which_collection_path_it_uses_and_why(capsys):
    def report(policy="MlpPolicy", env=None, callback=None, **settings):
        agent = TRPO(
            policy, env or make_vec_env(toy_envs.Clock, workers=1), gradient="score", n_steps=4, verbose=1, **settings
        )
        agent.learn(4, callback, log_interval=None).learn(4, callback, log_interval=None)
        assert capsys.readouterr().out.count(str(agent.collection)) == 1
        return str(agent.collection)

    assert "the fast path" in report() == report(OverridesValues)
    assert "step by step, since the policy has its own _get_action_dist" in report(OverridesDistribution)
    assert "step by step, since the callback RecordRewards" in report(callback=RecordRewards())
    assert "step by step, since the policy's noise" in report(use_sde=True)
    assert "through your DummyVecEnv" in report(env=toy_envs.Clock())


@pytest.mark.filterwarnings("ignore:.*already wrapped")
@pytest.mark.parametrize("ours", [True, False], ids=["our vector environment", "sb3's"])
def test_a_vec_monitor_keeps_whole_rollouts_and_writes_its_file(ours, tmp_path):
    inner = make_vec_env(toy_envs.Clock, 2, workers=1) if ours else DummyVecEnv([toy_envs.Clock] * 2)
    agent = TRPO("MlpPolicy", VecNormalize(VecMonitor(inner, str(tmp_path))), gradient="score", n_steps=6).learn(24)
    assert agent.collection.is_whole and ("the fast path" in str(agent.collection)) == ours
    assert load_results(tmp_path)[["r", "l"]].to_numpy().tolist() == [[4, 4]] * 6
    assert [episode["r"] for episode in agent.ep_info_buffer] == [4] * 6


@PATHS
def test_a_success_that_is_reported_only_when_it_happens_has_its_true_rate(callback, curvrl):
    env = make_vec_env(toy_envs.Lottery, workers=1)
    agent = TRPO("MlpPolicy", env, gradient="score", n_steps=8).learn(16, callback())
    assert list(agent.ep_success_buffer) == [False, False, False, True] * 4
    curvrl("train --env toy_envs:Lottery --n-envs 1 --n-steps 8 --steps 8 --eval-episodes 0 --out run")
    assert "success rate 25.0%" in curvrl("evaluate run --episodes 40")


def test_results_do_not_depend_on_the_number_of_workers():
    weights = []
    for workers in (1, 3):
        env = make_vec_env("HopperBulletEnv-v0", 4, 0, workers=workers)
        agent = TRPO("MlpPolicy", env, gradient="score", n_steps=32, seed=0).learn(512)
        weights.append(dense.flat_parameters(agent.policy))
        env.close()
    assert torch.equal(*weights)


@pytest.mark.parametrize("steps", [32, 64], ids=["step by step", "whole"])
def test_normalised_integers_are_stored_as_the_policy_saw_them(steps):
    env = VecNormalize(make_vec_env("toy_envs:Echo-v0", 4, workers=1, env_kwargs={"observations": "counts"}))
    stored = TRPO("MlpPolicy", env, gradient="score", n_steps=8, seed=0).learn(steps).rollout_buffer.observations
    assert stored.min() < -0.5 and 0.5 < stored.max() < 3
