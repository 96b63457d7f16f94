from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector as wrappers
from scripted import collect

from curvrl.envs import Step, Worlds, make_vec_env
from curvrl.envs.factory import as_vec_env, make_env
from curvrl.errors import UserError

LIMIT = 14  # some episodes terminate before it, and some do not


def push(observations, masks=None):
    """A policy that depends only on the observation, so that an env's actions do not depend on when it idles."""
    return (observations[:, 0] * 1e4).astype(int) % 2


def transitions(env, seed=0, steps=90):
    """Each env's transitions without its idle steps, (envs, steps, 13).

    The columns are the observation (4), next observation (4), reward, done, truncated, episode return and length.
    """
    if seed is not None:
        env.seed(seed)
    observations = env.reset()
    rows_by_env = [[] for _ in range(env.num_envs)]
    for _ in range(steps):
        next_observations, rewards, dones, infos = env.step(push(observations))
        for index, info in enumerate(infos):
            if info.get("idle"):
                assert rewards[index] == 0 and not dones[index]
                continue
            last = info["terminal_observation"] if dones[index] else next_observations[index]
            episode = (info["episode"]["r"], info["episode"]["l"]) if dones[index] else (0, 0)
            row = *observations[index], *last, rewards[index], dones[index], info["TimeLimit.truncated"], *episode
            rows_by_env[index].append(row)
        observations = next_observations
    env.close()
    return np.array([rows[: steps * 2 // 3] for rows in rows_by_env])


def singles():
    return transitions(make_vec_env("CartPole-v1", 3, workers=1, env_kwargs={"max_episode_steps": LIMIT}))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("form", ["sync", "async", "wrapped"])
def test_each_autoreset_mode_gives_the_transitions_of_single_environments(mode, form):
    kind = "async" if form == "async" else "sync"
    env = gym.make_vec("CartPole-v1", 3, kind, {"autoreset_mode": mode}, max_episode_steps=LIMIT)
    env = as_vec_env(wrappers.RecordEpisodeStatistics(wrappers.ClipReward(env, 0, 2)) if form == "wrapped" else env)
    assert env.time_limit == LIMIT and env.get_attr("gravity") == [9.8] * 3
    expected = singles()
    assert {tuple(row) for row in expected[..., 9:11].reshape(-1, 2)} == {(0, 0), (1, 0), (1, 1)}
    np.testing.assert_array_equal(transitions(env), expected)


def native(num_envs):
    return gym.make_vec("CartPole-v1", num_envs, max_episode_steps=LIMIT)


def pool(num_envs, seed):
    envpool = pytest.importorskip("envpool")
    return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, seed=seed, max_episode_steps=LIMIT, num_threads=1)


@pytest.mark.parametrize("limit", [LIMIT, 5])
@pytest.mark.parametrize("make", [native, pool])
def test_native_and_envpool_transitions_match_cartpole(make, limit):
    def seeded_env(seed):
        return make_vec_env(make, 3, seed, env_kwargs={"max_episode_steps": limit})

    recorded = transitions(seeded_env(0), None, 240)
    single = gym.make("CartPole-v1").unwrapped
    for env_rows in recorded:
        age = 0
        for row in env_rows:
            if age == 0:
                assert np.abs(row[:4]).max() <= 0.05
                single.reset()
            single.state = row[:4]
            age = age + 1
            next_observation, reward, terminated, _, _ = single.step(push(np.float32([row[:4]]))[0])
            np.testing.assert_allclose(row[4:9], [*next_observation, reward], atol=1e-5)
            assert row[9] == (terminated or age == limit)
            if row[9]:
                assert row[11] == row[12] == age and (row[10] != terminated or age == limit)
                age = 0
    np.testing.assert_array_equal(transitions(seeded_env(0), None, 240), recorded)
    assert (transitions(seeded_env(1), None, 240) != recorded).any()


def test_a_rollout_marks_the_idle_step_after_each_end():
    with closing(as_vec_env(native(3))) as env:
        env.reset()
        rollout = collect(env, push, 40)
    assert env.can_idle and rollout.masks is None and rollout.dones.sum() == len(rollout.endings) >= 6
    np.testing.assert_array_equal(rollout.idle[1:], rollout.dones[:-1])
    np.testing.assert_array_equal(rollout.rewards, ~rollout.idle)


def test_a_factory_without_num_envs_keeps_its_size_whatever_the_workers():
    def make():
        return gym.make_vec("CartPole-v1", 3, "sync", max_episode_steps=LIMIT)

    np.testing.assert_array_equal(transitions(make_vec_env(make, 8, workers=2)), singles())
    with pytest.raises(UserError, match="makes 3 at once"):
        make_vec_env(make, wrapper_class=gym.Wrapper)
    with make_env(make) as env:
        assert env.reset(seed=0)[0].shape == env.step(0)[0].shape == (4,)
    assert as_vec_env(env) is env and as_vec_env("CartPole-v1") == "CartPole-v1"


class Counters(Worlds):
    observation_space = gym.spaces.Dict({"count": gym.spaces.Box(0, 99, (1,))})
    action_space = gym.spaces.Discrete(3)

    def __init__(self, count):
        self.count = count
        self.values = np.zeros((count, 1))

    def reset(self, index, seed=None, options=None):
        self.values[index] = 0
        return {"count": self.values[index]}, {}

    def step(self, actions):
        self.values[:, 0] += actions
        return Step({"count": self.values}, actions, self.values[:, 0] >= 4, [False] * self.count)

    def action_masks(self):
        return self.values + np.arange(3) != 2


@pytest.mark.parametrize("form", ["class", "instance", "wrapped"])
def test_custom_worlds_support_a_time_limit_and_masks(form):
    worlds = Counters(2) if form == "instance" else Counters
    wrapper = gym.Wrapper if form == "wrapped" else None
    env = make_vec_env(worlds, 2, workers=1, env_kwargs={"max_episode_steps": 2}, wrapper_class=wrapper)
    env.reset()
    assert env.time_limit == 2 and env.has_attr("action_masks") and not env.has_attr("nothing")
    assert env.action_masks().tolist() == np.stack(env.env_method("action_masks")).tolist() == [[1, 1, 0]] * 2
    rollout = collect(env, lambda _, masks: (masks * np.arange(3)).argmax(axis=1), 3)
    assert rollout.observations["count"][:, 0, 0].tolist() == [0, 1, 0, 1]
    assert rollout.masks[:, 1].tolist() == [[1, 1, 0], [1, 0, 1], [1, 1, 0]]
    info = rollout.endings[0][2]
    assert info["TimeLimit.truncated"] and info["terminal_observation"]["count"] == 3 == info["episode"]["r"]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_infos_may_come_as_a_list(mode):
    env = gym.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": mode}, max_episode_steps=LIMIT)
    env = as_vec_env(wrappers.DictInfoToList(wrappers.RecordEpisodeStatistics(env)))
    np.testing.assert_array_equal(transitions(env), singles())


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "kind, options",
    [("sync", {}), ("async", {"autoreset_mode": AutoresetMode.DISABLED}), ("async", {"shared_memory": False})],
)
def test_an_env_that_is_reset_alone_is_given_no_options(kind, options):
    class Strict(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed, options=None if options is None else options["inner"])

    env = as_vec_env(gym.make_vec("CartPole-v1", 3, kind, options, [Strict], max_episode_steps=LIMIT))
    np.testing.assert_array_equal(transitions(env), singles())


def test_episode_statistics_are_right_despite_old_gymnasiums_miscount():
    class Old(wrappers.RecordEpisodeStatistics):
        """As before Gymnasium 1.4, it takes the first step of an episode for a reset."""

        def step(self, actions):
            restarted = self.prev_dones
            result = super().step(actions)
            self.episode_returns[restarted] = self.episode_lengths[restarted] = 0
            return result

    env = gym.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": AutoresetMode.SAME_STEP}, max_episode_steps=LIMIT)
    np.testing.assert_array_equal(transitions(as_vec_env(Old(env))), singles())


@pytest.mark.parametrize("wrapper", [lambda env: env, wrappers.RecordEpisodeStatistics])
def test_envpool_atari_plays_every_life_and_reports_the_whole_games_score(wrapper):
    envpool = pytest.importorskip("envpool")
    options = {"num_envs": 1, "num_threads": 1, "seed": 0, "episodic_life": True, "reward_clip": True}
    with closing(as_vec_env(wrapper(envpool.make_gymnasium("SpaceInvaders-v5", **options)))) as env:
        env.reset()
        for _ in range(2):
            lives = []
            score = 0
            clipped_return = 0
            steps = 0
            info = {}
            while "episode" not in info:
                _, rewards, dones, (info,) = env.step(np.ones(1, int))
                score = score + info.get("reward", 0)
                clipped_return = clipped_return + rewards[0]
                if "idle" not in info:
                    steps += 1
                if dones[0]:
                    lives.append(info["lives"])
            assert lives == [2, 1, 0] and 0 < clipped_return < score
            assert (info["episode"]["r"], info["episode"]["l"]) == (score, steps)
