"""The on-policy learner solves small tasks with each provider and space, and refuses what it does not support."""

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from toy_providers import NAMES, SOLVERS

from curvrl.agents import NPG, TRPO
from curvrl.envs import make_vec_env


def trained_return(algorithm, policy="MlpPolicy", provider="adacurv-adam", updates=20, policy_kwargs=None, **options):
    """Trains on `Echo(**options)` and returns the deterministic policy's mean return."""
    env = make_vec_env(toy_envs.Echo, 8, 0, workers=1, env_kwargs=options)
    settings = {"n_steps": 16, "n_critic_updates": 2, "target_kl": 0.05, "policy_kwargs": policy_kwargs}
    agent = algorithm(policy, env, gradient="score", provider=provider, seed=0, **settings).learn(128 * updates)
    return evaluate_policy(agent, agent.get_env(), 32)[0]


@pytest.mark.parametrize("provider", NAMES)
@pytest.mark.parametrize("algorithm", [NPG, TRPO])
def test_reaches_the_known_optimum(algorithm, provider):
    updates = 20 if provider in SOLVERS else 80  # the others do not invert the Fisher matrix
    assert trained_return(algorithm, provider=provider, updates=updates) > -0.08  # acting at random gives about -0.6


@pytest.mark.parametrize(("algorithm", "provider"), [(NPG, "adacurv-adam"), *((TRPO, name) for name in NAMES)])
def test_learns_cartpole(algorithm, provider):
    env = make_vec_env("CartPole-v1", 8, 0, workers=1, env_kwargs={"max_episode_steps": 200})
    agent = algorithm("MlpPolicy", env, gradient="score", provider=provider, n_steps=64, seed=0)
    assert evaluate_policy(agent.learn(6000), env, 8)[0] > 150


@pytest.mark.parametrize("actions", ["discrete", "multi-discrete", "multi-binary"])
def test_every_kind_of_action(actions):
    assert trained_return(TRPO, actions=actions) == 0


def test_dict_observations():
    assert trained_return(TRPO, "MultiInputPolicy", actions="discrete", observations="dict", updates=5) == 0


def test_image_observations():
    small = {"features_extractor_kwargs": {"features_dim": 16}}
    assert (
        trained_return(TRPO, "CnnPolicy", actions="discrete", observations="image", updates=4, policy_kwargs=small) == 0
    )


@pytest.mark.slow
def test_a_walking_robot_learns():
    agent = TRPO(
        "MlpPolicy",
        make_vec_env("HopperBulletEnv-v0", 16, 0, workers=1),
        gradient="score",
        n_steps=32,
        anneal=False,
        seed=0,
    )
    untrained = evaluate_policy(agent, agent.get_env(), 32, deterministic=False)[0]
    assert evaluate_policy(agent.learn(15_000), agent.get_env(), 32, deterministic=False)[0] > 3 * untrained > 30


def test_takes_an_id_or_a_plain_environment_as_sb3_does():
    for env in ("Pendulum-v1", gym.make("Pendulum-v1")):
        agent = TRPO("MlpPolicy", env, gradient="score", n_steps=64).learn(128)
        assert agent.num_timesteps == 128
        assert agent.predict(np.zeros(3))[0].shape == (1,)


@pytest.mark.parametrize(
    "space",
    [spaces.Sequence(spaces.Discrete(2)), spaces.Box(-np.inf, np.inf), spaces.Text(3)],
    ids=str,
)
def test_an_unsupported_space_is_refused_at_construction(space):
    with pytest.raises(ValueError, match="space"):
        TRPO("MlpPolicy", toy_envs.Echo(space))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_kl": 0},
        {"gamma": 2},
        {"ent_coef": -1},
        {"n_steps": 0},
        {"final_std_ratio": 0},
        {"reused_rollouts": -1},
        {"final_gamma": 1},
    ],
    ids=str,
)
def test_a_setting_out_of_range_is_named_in_the_error(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        TRPO("MlpPolicy", toy_envs.Echo(), **settings)
