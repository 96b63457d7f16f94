import math
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env as gymnasium_check
from stable_baselines3.common.env_checker import check_env as sb3_check

from curvrl.envs import make_vec_env
from curvrl.envs.robots.bullet import pybullet

ID = "curvrl/Basketball-v0"
RELEASE = (0.65, 0.0, 1.5)
STILL = np.zeros(12, np.float32)


@pytest.fixture
def env():
    with closing(gym.make(ID).unwrapped) as env:
        yield env


def play(env, act=lambda: STILL):
    """Finish the episode, and return its total reward and whether it scored."""
    total = 0.0
    done = False
    while not done:
        _, reward, done, _, info = env.step(act())
        total += reward
    return total, info["is_success"]


def throw(env, angle=0.0, scale=1.0, error=(0, 0, 0)):
    """Release the ball at `scale` times the ideal velocity plus `error`, and finish the episode."""
    env.reset(options={"angle": angle})
    env.court.move_ball(RELEASE, tuple(scale * np.array(env.hoop.ideal_velocity(RELEASE)) + error))
    return play(env)


def test_passes_the_gymnasium_and_sb3_env_checkers():
    with closing(gym.make(ID, render_mode="rgb_array").unwrapped) as env:
        gymnasium_check(env)
        sb3_check(env)
        frame = env.render()
    assert frame.dtype == np.uint8 and frame.flags.c_contiguous and frame.std() > 10


def test_the_ideal_velocity_scores_at_every_angle(env):
    assert all(throw(env, angle)[1] for angle in range(-15, 16))


@pytest.mark.parametrize("scale, error", [(0.5, (0, 0, 0)), (1.6, (0, 0, 0)), (1, (0, 0.8, 0))], ids=str)
def test_a_short_long_or_wide_throw_misses_and_pays_less(env, scale, error):
    total, scored = throw(env, 0, scale, error)
    assert not scored and total < throw(env)[0] - 100


def test_up_through_the_rim_and_back_is_no_basket(env):
    env.reset(options={"angle": 0})
    env.court.move_ball((1.5, 0, 0.6), (0, 0, 4))
    assert not play(env)[1]


def test_doing_nothing_and_random_actions_score_under_one_percent(env):
    env.reset(seed=0)
    assert not play(env)[1]
    env.action_space.seed(0)
    baskets = 0
    for _ in range(200):
        env.reset()
        baskets += play(env, env.action_space.sample)[1]
    assert baskets < 2


def test_the_closed_form_flight_agrees_with_the_simulated_one(env):
    errors = np.random.default_rng(0).normal(0, 0.3, (60, 3))
    with closing(gym.make(ID, flight="stepped").unwrapped) as stepped:
        instant, simulated = (np.array([throw(variant, 5, 1, error) for error in errors]) for variant in (env, stepped))
    assert 10 < instant[:, 1].sum() < 50
    np.testing.assert_allclose(instant, simulated, atol=1e-6)


def test_the_ball_flies_undamped_and_bounces_off_the_rim(env):
    env.reset(options={"angle": 0})
    env.court.move_ball((1, 1, 3), (0, 5, 0))
    for _ in range(24):
        env.court.advance()
    assert env.court.ball()[0][1] == pytest.approx(3.5)
    env.court.move_ball((1.5, 0.3, 1.5), (0, 0, 0))
    vertical_speeds = []
    for _ in range(24):
        env.court.advance()
        vertical_speeds.append(env.court.ball()[1][2])
    assert max(vertical_speeds) > 0.5


def test_the_ball_is_held_by_the_hands_alone(env):
    def height_after(steps):
        for _ in range(steps):
            env.court.drive(0.0)
            env.court.advance()
        return env.court.ball()[0][2]

    env.reset(seed=0)
    start = env.court.ball()[0][2]
    court = env.court
    assert start - 0.05 < height_after(16) <= start  # free, it would fall by half a metre
    for link in range(-1, 12):
        pybullet.setCollisionFilterPair(court._robot, court._ball, link, -1, False, court.client.id)
    assert height_after(16) < start - 0.4


@pytest.mark.parametrize("side", [0, 1])
def test_joints_reach_their_limits_and_keep_them(env, side):
    env.reset(seed=0)
    court = env.court
    limits = np.array([pybullet.getJointInfo(court._robot, joint, court.client.id)[8:10] for joint in range(12)])
    court.move_ball((3, 3, 1), (0, 0, 0))
    angles = []
    for _ in range(96):
        court.drive(2.0 * side - 1)
        court.advance()
        angles.append(court.joints()[:12])
    assert (limits[:, 0] - 0.1 < angles).all() and (angles < limits[:, 1] + 0.1).all()
    np.testing.assert_allclose(angles[-1], limits[:, side], atol=0.02)


def test_seeded_episodes_repeat_in_any_order_and_the_hoop_can_be_placed(env):
    def episode(seed):
        env.reset(seed=seed)
        env.action_space.seed(seed)
        return play(env, env.action_space.sample)

    assert [episode(seed) for seed in range(8)] == [episode(seed) for seed in range(7, -1, -1)][::-1]
    observation, _ = env.reset(options={"angle": 30, "distance": 2})
    assert env.hoop.centre == pytest.approx((math.sqrt(3), 1, 1)) and observation[-1] == pytest.approx(math.pi / 6)
    with pytest.raises(ValueError, match="does not fit"):
        gym.make(ID, rim_radius=0.1)


def test_the_vector_env_matches_the_single_env(env):
    vector = make_vec_env(ID, workers=1)
    np.testing.assert_array_equal(env.reset(seed=vector.seed(4)[0])[0], vector.reset()[0])
    action = np.full(12, 0.1, np.float32)
    np.testing.assert_array_equal(env.step(action)[0], vector.step(action[None])[0][0])
    assert vector.render_mode == "rgb_array" and vector.get_attr("flight") == ["instant"]
    assert vector.metadata["curvrl_preset"] == "basketball"
    vector.close()
