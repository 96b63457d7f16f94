"""The default settings that Python and the command share, and the environments that are built from an id."""

import copy

import dense
import gymnasium as gym
import numpy as np
import pytest
import torch
from driving import AtRolloutEnd, RecordRewards
from launch import weights
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn
from toy_envs import Clock, Point, Points

from curvrl.agents import TRPO
from curvrl.envs import make_vec_env


@pytest.mark.parametrize(
    "env", [pytest.param("HopperBulletEnv-v0", marks=pytest.mark.slow), "Pendulum-v1", "curvrl/Basketball-v0"]
)
def test_python_and_the_command_train_the_same_weights(env, curvrl, tmp_path):
    steps = 2048 if "Basketball" in env else 1280
    curvrl(f"train --env {env} --steps {steps} --seed 3 --eval-episodes 0 --workers 1 --out run")
    agent = TRPO("MlpPolicy", env, seed=3).learn(steps)
    assert {name: tensor.tolist() for name, tensor in agent.policy.state_dict().items()} == weights(tmp_path / "run")
    assert (agent.recipe.target_kl == 0.05) == ("Basketball" in env)


@pytest.mark.filterwarnings("ignore:An observation holds")
def test_envs_built_from_an_id_appear_as_one_env_and_follow_set_attr():
    agent = TRPO("MlpPolicy", "toy_envs:Clock-v0", gradient="score", n_steps=512, n_critic_updates=1)

    def counts(callback):
        return callback.n_calls, callback.num_timesteps, callback.locals["rollout_buffer"].n_envs

    counting = AtRolloutEnd(counts)
    assert agent.learn(1024, counting).get_env().num_envs == 1
    assert counting.results == [(512, 512, 4), (1024, 1024, 4)]

    assert agent.get_env().env_method("get_episode_rewards") == [[4] * 256]
    assert copy.deepcopy(agent).learn(512, RecordRewards(), reset_num_timesteps=False).num_timesteps == 1536

    watching = RecordRewards()
    agent.learn(512, watching, reset_num_timesteps=False)
    assert np.shape(watching.rewards) == (512, 1)
    agent.get_env().set_attr("ending", "never")
    agent.learn(512)
    assert agent.rollout_buffer.observations.shape == (128, 4, 1) and not agent.ep_info_buffer


def test_the_plain_preset_has_no_schedules_reuse_or_normalisation():
    agent = TRPO("MlpPolicy", "HopperBulletEnv-v0", preset="plain")
    recipe = agent.recipe
    assert (recipe.n_envs, recipe.n_steps) == (1, 2048)
    assert (recipe.gamma, recipe.gae_lambda, recipe.target_kl) == (0.99, 0.95, 0.03)
    assert not any(
        [recipe.anneal, recipe.final_gamma, recipe.final_std_ratio, recipe.reused_rollouts, recipe.bound_coef]
    )
    assert agent.trainer.policy.normaliser is None and agent.policy.log_std.tolist() == [-0.5] * 3
    assert {type(layer) for layer in agent.policy.mlp_extractor.value_net} == {nn.Linear, nn.Tanh}


@pytest.mark.parametrize(
    ("env", "fisher_share", "gamma"), [("Walker2DBulletEnv-v0", 1, 0.98), ("CartPole-v1", 0.25, 0.997)]
)
def test_a_robot_uses_all_fisher_samples_and_discrete_actions_get_a_high_gamma(env, fisher_share, gamma):
    agent = TRPO("MlpPolicy", env, gradient="score", n_envs=1)
    assert (agent.fisher_share, agent.gamma) == (fisher_share, gamma)


def test_explicit_settings_override_the_preset():
    arguments = {"net_arch": [5], "activation_fn": nn.ELU, "log_std_init": -1}
    agent = TRPO("MlpPolicy", Point(), gamma=0.9, final_std_ratio=None, policy_kwargs=arguments, preset="thesis")
    critic = agent.policy.mlp_extractor.value_net
    assert (critic[0].out_features, type(critic[1]), agent.policy.log_std.tolist()) == (5, nn.ELU, [-1, -1])
    assert (agent.gamma, agent.final_gamma, agent.gae_lambda, agent.n_steps) == (0.9, None, 0.97, 500)
    with_numpy_scalars = TRPO("MlpPolicy", Point(), gradient="score", n_steps=np.int64(8), gamma=np.float32(0.5))
    assert with_numpy_scalars.learn(16).rollout_buffer.gamma == 0.5
    for mistake, message in [({"actor_layers": [3], "policy_kwargs": arguments}, "Give one"), ({"aneal": 0}, "anneal")]:
        with pytest.raises(ValueError, match=message):
            TRPO("MlpPolicy", Point(), **mistake)


def test_a_setting_changed_between_updates_takes_effect():
    agent = TRPO("MlpPolicy", Point(), gradient="score", n_steps=16, anneal=False).learn(16)
    agent.target_kl = 0.123
    assert agent.learn(16).logger.name_to_value["train/target_kl"] == 0.123


@pytest.mark.parametrize(
    ("wrap", "observations", "rewards"),
    [
        (lambda: make_vec_env(Point), True, True),
        (lambda: VecNormalize(make_vec_env(Point)), False, False),
        (lambda: VecFrameStack(VecNormalize(make_vec_env(Point)), 2), False, False),
        (lambda: gym.wrappers.NormalizeObservation(Point()), True, True),
        (lambda: make_vec_env(Point, wrapper_class=gym.wrappers.NormalizeReward), True, True),
    ],
)
def test_nothing_is_normalised_twice(wrap, observations, rewards):
    state = TRPO("MlpPolicy", wrap(), n_steps=8, normalize=True, gradient="score").learn(16).state_dict()
    normalises_observations = any("normaliser" in name for name in state["policy"])
    normalises_rewards = state["learner"]["sums"]["periods"].any()
    assert (normalises_observations, normalises_rewards) == (observations, rewards)


def test_a_users_extractor_sees_unnormalised_observations():
    class CustomExtractor(FlattenExtractor):
        pass

    class CustomPolicy(ActorCriticPolicy):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, features_extractor_class=CustomExtractor, **options)

    for policy, arguments in (("MlpPolicy", {"features_extractor_class": CustomExtractor}), (CustomPolicy, {})):
        agent = TRPO(policy, Clock(), n_steps=8, policy_kwargs=arguments).learn(8)
        assert agent.policy.extract_features(torch.tensor([[3.0]])).item() == 3


@pytest.mark.parametrize("first_resets", [False, True])
def test_short_learn_calls_neither_widen_the_noise_nor_freeze_the_policy(first_resets):
    def record(callback):
        callback.locals["rollout_buffer"].advantages.fill(0)  # so that only its schedule moves the noise
        return callback.model.policy.log_std.mean().item(), callback.logger.name_to_value["train/target_kl"]

    env = make_vec_env(Points, 256, workers=1)
    log = AtRolloutEnd(record)
    agent = TRPO("MlpPolicy", env, n_critic_updates=0, sub_sampling_factor=64, target_kl=0.01, seed=0)
    for call in range(12):
        agent.learn(5 * 2048, log, reset_num_timesteps=first_resets and call == 0)
    noise, bounds = np.transpose(log.results)
    assert (noise - np.minimum.accumulate(noise)).max() < 0.15 and noise[-1] < noise[0] - 0.2
    assert bounds[6::5].min() > 0.005


def test_learn_calls_that_share_planned_steps_equal_one_run():
    def make(**settings):
        return TRPO("MlpPolicy", make_vec_env(Point, 2, 0, workers=1), gradient="score", n_steps=16, seed=0, **settings)

    whole = make().learn(128)
    pieces = make(planned_steps=128)
    for _ in range(4):
        pieces.learn(32, reset_num_timesteps=False)
    assert make(planned_steps=128).learn(32).learn(32).logger.name_to_value["train/target_kl"] == pytest.approx(0.0105)
    assert torch.equal(*(dense.flat_parameters(agent.policy) for agent in (whole, pieces)))


def test_the_kl_bound_may_be_a_function_of_the_progress(tmp_path):
    log = AtRolloutEnd(lambda callback: callback.logger.name_to_value["train/target_kl"])
    agent = TRPO("MlpPolicy", Point(), gradient="score", n_steps=8, target_kl=lambda remaining: 0.04 * remaining)
    agent.learn(32, log)
    assert log.results[1:] == pytest.approx([0.03, 0.02, 0.01])
    agent.save(tmp_path / "model")
    assert TRPO.load(tmp_path / "model").target_kl(0.5) == 0.02
