import gymnasium as gym
import numpy as np
import psutil
import pytest

from curvrl.envs import make_vec_env
from curvrl.envs.robots.bullet import pybullet
from curvrl.envs.robots.locomotion import LocomotionWorlds
from curvrl.envs.robots.walkers import ROBOTS

HOPPER = ROBOTS["HopperBulletEnv-v0"]


@pytest.mark.parametrize("env_id", ROBOTS)
def test_matches_the_reference_over_several_episodes(env_id):
    reference = gym.make(f"pybullet_envs_gymnasium:{env_id}", max_episode_steps=250)
    reference.reset(seed=0)  # its first episode differs from all later ones
    ours = LocomotionWorlds(ROBOTS[env_id], 2, max_episode_steps=250)
    ours.reset(0, seed=99)
    random = np.random.default_rng(0)
    assert ours.observation_space.shape == reference.observation_space.shape
    assert ours.action_space == reference.action_space
    for episode in range(4):
        np.testing.assert_allclose(ours.reset(1, seed=episode)[0], reference.reset(seed=episode)[0], atol=1e-5)
        done = False
        while not done:
            actions = random.normal(0, 0.2 + 0.4 * episode, (2, *ours.action_space.shape)).astype(np.float32)
            observation, reward, terminated, truncated, _ = reference.step(actions[1])
            step = ours.step(actions)
            np.testing.assert_allclose(step.observations[1], observation, atol=1e-5, rtol=0)
            assert step.rewards[1] == pytest.approx(reward, abs=1e-5)
            assert (step.terminated[1], step.truncated[1]) == (terminated, truncated)
            done = terminated or truncated
    reference.close()
    ours.close()


def trajectory(worlds, seed):
    actions = np.random.default_rng(seed).uniform(-1, 1, (40, 1, *worlds.action_space.shape))
    return [worlds.reset(0, seed)[0], *(worlds.step(action).observations[0] for action in actions)]


@pytest.mark.parametrize("env_id", ROBOTS)
def test_a_seeded_episode_does_not_depend_on_earlier_ones(env_id):
    worlds = LocomotionWorlds(ROBOTS[env_id], 1)
    fresh = trajectory(worlds, 1)
    trajectory(worlds, 2)
    np.testing.assert_array_equal(trajectory(worlds, 1), fresh)
    worlds.close()


def test_closing_twice_does_not_disconnect_a_reused_client_id():
    first = LocomotionWorlds(HOPPER, 1)
    expected = trajectory(first, 0)
    first.close()
    second = LocomotionWorlds(HOPPER, 1)
    first.close()
    np.testing.assert_array_equal(trajectory(second, 0), expected)
    second.close()


def test_resets_add_no_bodies_or_memory():
    worlds = LocomotionWorlds(HOPPER, 1)
    trajectory(worlds, 0)
    before = psutil.Process().memory_info().rss
    for _ in range(2000):
        worlds.reset(0)
    assert pybullet.getNumBodies(worlds.clients[0]) == 2
    assert psutil.Process().memory_info().rss - before < 5e6
    worlds.close()


def test_renders_without_a_display():
    env = make_vec_env("AntBulletEnv-v0", env_kwargs={"render_mode": "rgb_array"})
    env.reset()
    frame = env.get_images()[0]
    assert frame.dtype == np.uint8 and frame.shape == (240, 320, 3) and frame.flags.c_contiguous
    assert frame.std() > 10
    env.close()
