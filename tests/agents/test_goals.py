"""Goal relabelling: its rewards and terminations are those that the wrapped environment would really have given."""

import warnings
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from driving import sampler
from gymnasium import spaces, wrappers
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from toy_envs import Point, Reach

from curvrl.agents import TRPO
from curvrl.envs import make_vec_env

SMALL = {"actor_layers": (32,), "critic_layers": (32, 32), "batch_size": 64, "seed": 0}
NOT_RELABELLED = "Goals are not relabelled"
RADIUS = 0.3


@pytest.mark.parametrize("workers", [1, 2])
def test_a_relabelled_goal_comes_from_the_same_episode_with_the_envs_reward_and_termination(workers, monkeypatch):
    agent = TRPO("MlpPolicy", make_vec_env(Reach, 4, 0, workers=workers), n_critic_updates=0, **SMALL).learn(512)
    trainer = agent.trainer
    buffer = agent.trainer.buffer
    drawn = []
    monkeypatch.setattr(type(trainer.policy), "features", lambda _, raw: drawn.append(raw) or raw["id"])
    sequences = sampler(agent).sequences(500, 8)
    rewards = sequences.reward
    terminated = sequences.terminated
    sampled_obs = {key: values.reshape(len(rewards) + 1, -1) for key, values in drawn[0].items()}
    is_met = np.abs(sampled_obs["achieved_goal"][1:] - sampled_obs["desired_goal"][1:]) <= 0.1
    assert (rewards == is_met - 1.0)[sequences.is_valid].all() and (terminated == is_met)[sequences.is_valid].all()

    stored_obs = buffer.read("observations", np.arange(buffer.total))
    real, reached = (
        set(zip(stored_obs["id"][:, 0], stored_obs[key][:, 0], strict=True))
        for key in ("desired_goal", "achieved_goal")
    )
    goals = list(zip(sampled_obs["id"][0], sampled_obs["desired_goal"][0], strict=True))
    assert set(goals) <= real | reached
    assert np.mean([goal in reached for goal in goals]) == pytest.approx(0.8, abs=0.02)


class Stuck(Reach):
    """A `Reach` that cannot move in episodes whose id is negative."""

    def step(self, action):
        return super().step(action * (self.id > 0))


def test_the_actor_is_given_no_goal_that_is_achieved_already(monkeypatch):
    agent = TRPO("MlpPolicy", make_vec_env(Stuck, 4, 0, workers=1), **SMALL).learn(512)
    trainer = agent.trainer
    features = type(trainer.policy).features
    drawn = []
    monkeypatch.setattr(type(trainer.policy), "features", lambda self, raw: drawn.append(raw) or features(self, raw))
    sampler(agent).states(1024)
    sampled_obs = drawn[0]
    stored_obs = trainer.buffer.read("observations", np.arange(trainer.buffer.total))
    is_real = np.isin(sampled_obs["desired_goal"], stored_obs["desired_goal"])
    can_move = sampled_obs["id"] > 0
    assert is_real[~can_move].all() and is_real[can_move].mean() == pytest.approx(0.2, abs=0.06)
    assert 0.95 <= trainer.schedule().gamma <= 0.98  # though episodes have terminated


@pytest.mark.slow
def test_bit_flipping_is_learned_with_sb3s_her_arguments():
    env = make_vec_env(lambda: BitFlippingEnv(8, max_steps=8), 8, 0, workers=1)
    her = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"goal_selection_strategy": "future"}}
    agent = TRPO("MultiInputPolicy", env, seed=0, critic_layers=(64, 64), **her)
    assert agent.recipe == TRPO("MlpPolicy", env, critic_layers=(64, 64)).recipe
    with pytest.raises(ValueError, match="achieved_goal"):
        TRPO("MlpPolicy", Point(), **her)
    lengths = evaluate_policy(agent.learn(5000), env, 48, return_episode_rewards=True)[1]
    assert np.mean(np.array(lengths) < 8) > 0.9


class Plane(gym.Env):
    """Move a point to within `RADIUS` of a goal. The third action is a boost, which doubles the speed."""

    observation_space = spaces.Dict(
        {key: spaces.Box(-1, 1, (2,)) for key in ("observation", "achieved_goal", "desired_goal")}
    )
    action_space = spaces.Box(-1, 1, (3,))
    ends_at_goal = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = np.float32(self.np_random.uniform(-1, 1, (2, 2)))
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        speed = 0.4 if action[2] > 0 else 0.2
        self.position = np.clip(self.position + speed * action[:2], -1, 1, dtype=np.float32)
        self.age += 1
        obs = self.observe()
        info = self.info()
        reward = self.compute_reward(obs["achieved_goal"], obs["desired_goal"], info)
        return obs, reward, bool(self.ends_at_goal and reward == 0), self.age == 10, info

    def observe(self):
        return {"observation": self.position, "achieved_goal": self.position, "desired_goal": self.goal}

    def info(self):
        return {}

    def compute_reward(self, achieved, desired, info):
        return is_near(achieved, desired) - 1.0


class Ending(Plane):
    ends_at_goal = True


class BoostCharge(gym.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward - 0.5 * (action[2] > 0), *rest


def is_near(achieved, desired):
    return np.linalg.norm(achieved - desired, axis=-1) < RADIUS


def filled(env, steps=1024, **settings):
    """An agent with `steps` transitions in its replay buffer, which has not yet updated."""
    if not hasattr(env, "num_envs"):
        env = make_vec_env(env, 4, 0, workers=1)
    return TRPO("MlpPolicy", env, learning_starts=100_000, **SMALL, **settings).learn(steps)


def replayed(agent):
    """The raw next observations, the actions, the rewards and the terminations of a batch that the critic would get."""
    policy_type = type(agent.trainer.policy)
    features = policy_type.features
    drawn = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy_type, "features", lambda self, raw: drawn.append(raw) or features(self, raw))
        sequences = sampler(agent).sequences(1000, 4)
    time, batch = sequences.reward.shape

    def next_steps(part):
        if isinstance(part, dict):
            return {key: next_steps(value) for key, value in part.items()}
        return part.reshape(time + 1, batch, *part.shape[1:])[1:][sequences.is_valid]

    columns = sequences.action[:-1].numpy(), sequences.reward, sequences.terminated
    return next_steps(drawn[0]), *(column[sequences.is_valid] for column in columns)


def require_the_plain_outcomes(agent, ends_at_goal):
    obs, _, rewards, terminated = replayed(agent)
    is_met = is_near(obs["achieved_goal"], obs["desired_goal"])
    assert is_met.mean() > 0.25  # three times as many as under the real goals
    np.testing.assert_allclose(rewards, is_met - 1.0, atol=1e-6)
    np.testing.assert_array_equal(terminated, is_met & ends_at_goal)


def test_a_relabelled_reward_keeps_what_wrappers_pay_beyond_compute_reward():
    agent = filled(lambda: BoostCharge(wrappers.TransformReward(Plane(), lambda reward: reward + 1)))
    obs, actions, rewards, _ = replayed(agent)
    is_met = is_near(obs["achieved_goal"], obs["desired_goal"])
    assert is_met.mean() > 0.25
    np.testing.assert_allclose(rewards, is_met - 0.5 * (actions[:, 2] > 0), atol=1e-6)


def test_relabelled_rewards_are_scaled_by_the_action_repeat():
    class Unreachable(Plane):
        observation_space = spaces.Dict({key: spaces.Box(-9, 9, (2,)) for key in Plane.observation_space})

        def observe(self):
            return super().observe() | {"desired_goal": self.goal + 5}

    obs, _, rewards, _ = replayed(filled(make_vec_env(Unreachable, 4, 0, workers=1, action_repeat=2)))
    is_met = is_near(obs["achieved_goal"], obs["desired_goal"])
    assert is_met.any() and not is_met.all()
    np.testing.assert_allclose(rewards, 2.0 * is_met - 2, atol=1e-6)


def random_wrappers(rng):
    """A wrapped environment, and the function of "the goal is met" and the action that its rewards really are."""
    base = rng.choice([Plane, Ending])
    layers = []
    scale = 1.0
    offset = 0.0
    charge = 0.0
    stack = rng.choice(["none", "gymnasium", "sb3"])
    for kind in rng.permutation(["scale", "offset", "charge", "observation", "goals"])[: rng.integers(1, 5)]:
        value = float(rng.choice([0.1, 3, 20]))
        if kind == "scale":
            layers.append(lambda env, value=value: wrappers.TransformReward(env, lambda reward: value * reward))
            scale, offset, charge = (value * term for term in (scale, offset, charge))
        elif kind == "offset":
            layers.append(lambda env, value=value: wrappers.TransformReward(env, lambda reward: reward + value))
            offset += value
        elif kind == "charge":
            layers.append(BoostCharge)
            charge += 0.5
        else:
            keys = ["observation"] if kind == "observation" else ["achieved_goal", "desired_goal"]
            layers.append(lambda env, keys=keys: with_scaled_keys(env, keys, 0.25))

    def make():
        env = base()
        for layer in layers:
            env = layer(env)
        return wrappers.FrameStackObservation(env, 3) if stack == "gymnasium" else env

    env = make_vec_env(make, 4, 0, workers=1)
    goal_scale = 0.25 if has_scaled_goals(make()) else 1
    env = VecFrameStack(env, 2) if stack == "sb3" else env

    def outcomes(obs, actions):
        achieved, desired = (
            obs[key].reshape(len(actions), -1)[:, -2:] / goal_scale for key in ("achieved_goal", "desired_goal")
        )
        is_met = is_near(achieved, desired)
        return scale * (is_met - 1.0) + offset - charge * (actions[:, 2] > 0), is_met & base.ends_at_goal

    return env, outcomes, goal_scale != 1


def with_scaled_keys(env, keys, factor):
    def scaled(obs):
        return obs | {key: factor * obs[key] for key in keys}

    return wrappers.TransformObservation(env, scaled, env.observation_space)


def has_scaled_goals(env):
    obs = env.reset()[0]
    return not np.allclose(np.ravel(obs["desired_goal"])[-2:], env.unwrapped.goal)


@pytest.mark.parametrize("seed", [*range(20), 56])
def test_under_random_wrappers_replayed_outcomes_are_the_real_ones(seed):
    env, outcomes, has_other_units = random_wrappers(np.random.default_rng(seed))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        obs, actions, rewards, terminated = replayed(filled(env))
    expected_rewards, expected_terminated = outcomes(obs, actions)
    np.testing.assert_allclose(rewards, expected_rewards, rtol=1e-4, atol=1e-4)
    np.testing.assert_array_equal(terminated, expected_terminated)
    # Only goals in other units than compute_reward's are a reason to do without relabelling.
    assert any(NOT_RELABELLED in str(warning.message) for warning in caught) == has_other_units


def test_a_shaped_reward_that_compute_reward_does_not_know_stops_relabelling():
    class Shaped(gym.Wrapper):
        def step(self, action):
            obs, reward, *rest = self.env.step(action)
            return obs, reward - np.linalg.norm(obs["achieved_goal"] - obs["desired_goal"]), *rest

    with pytest.warns(UserWarning, match=NOT_RELABELLED):
        obs, _, rewards, _ = replayed(filled(lambda: Shaped(Plane())))
    distance = np.linalg.norm(obs["achieved_goal"] - obs["desired_goal"], axis=1)
    np.testing.assert_allclose(rewards, (distance < RADIUS) - 1.0 - distance, atol=1e-5)


def test_vec_normalize_scales_relabelled_rewards_as_it_does_real_ones():
    env = VecNormalize(DummyVecEnv([Plane] * 4))
    obs, _, rewards, _ = replayed(filled(env))
    expected = env.normalize_reward(is_near(obs["achieved_goal"], obs["desired_goal"]) - 1.0)
    np.testing.assert_allclose(rewards, expected, atol=1e-5)


@pytest.mark.parametrize("ends_at_goal", [False, True])
@pytest.mark.parametrize("method", ["raises", "one bool for a batch"])
def test_terminations_are_right_though_compute_terminated_is_unusable(method, ends_at_goal):
    calls = []

    class Maze(Plane):
        def compute_terminated(self, achieved, desired, info):
            calls.append(1)
            if method == "raises":
                raise NotImplementedError
            return bool(ends_at_goal and np.linalg.norm(achieved - desired) < RADIUS)

    Maze.ends_at_goal = ends_at_goal
    agent = filled(Maze)
    require_the_plain_outcomes(agent, ends_at_goal)
    calls.clear()
    require_the_plain_outcomes(agent, ends_at_goal)
    assert len(calls) < 50  # not one for each of the 800 relabelled transitions


def test_a_termination_for_another_reason_than_the_goal_is_kept():
    class Cliff(Ending):
        def step(self, action):
            obs, reward, terminated, *rest = super().step(action)
            return obs, reward, terminated or bool(self.position[0] > 0.8), *rest

    obs, _, _, terminated = replayed(filled(Cliff))
    is_met = is_near(obs["achieved_goal"], obs["desired_goal"])
    has_fallen = obs["achieved_goal"][:, 0] > 0.8
    assert terminated[is_met].all() and not terminated[~is_met & ~has_fallen].any()
    assert terminated[has_fallen].mean() > 0.95  # a step that both fell and met its real goal is ambiguous


def test_the_networks_see_relabelled_goals_though_the_real_goal_never_changes():
    class Fixed(Plane):
        def observe(self):
            return super().observe() | {"desired_goal": np.float32([0.5, 0.5])}

    desired_goals = sampler(filled(Fixed)).sequences(500, 4).obs[..., 2:4]  # the keys are in alphabetical order
    assert 0.5 < desired_goals.std() < 2


def test_goals_of_different_shapes_are_not_relabelled():
    class Line(Plane):
        observation_space = spaces.Dict(achieved_goal=spaces.Box(-1, 1, (2,)), desired_goal=spaces.Box(-1, 1, (1,)))

        def observe(self):
            return {"achieved_goal": self.position, "desired_goal": self.goal[:1]}

    with pytest.warns(UserWarning, match="different shapes"):
        assert not filled(Line, 256).trainer.learner.relabeller.is_on


def test_a_compute_reward_that_takes_no_batches_is_called_for_many_steps_in_one_request(monkeypatch):
    agent = filled(Informed)
    sampler(agent)
    env_method = mock.Mock(wraps=agent.env.env_method)
    monkeypatch.setattr(agent.env, "env_method", env_method)
    require_the_plain_outcomes(agent, False)
    assert env_method.call_count == 2  # for the real goals, and for the new ones


def test_goals_may_be_dicts():
    part = spaces.Dict(x=spaces.Box(-1, 1, (1,)), y=spaces.Box(-1, 1, (1,)))

    def as_dict(point):
        return {"x": point[:1], "y": point[1:]}

    def as_array(goal):
        return np.concatenate([goal["x"], goal["y"]], -1)

    class Kitchen(Plane):
        observation_space = spaces.Dict(achieved_goal=part, desired_goal=part)

        def observe(self):
            return {"achieved_goal": as_dict(self.position), "desired_goal": as_dict(self.goal)}

        def compute_reward(self, achieved, desired, info):
            return super().compute_reward(as_array(achieved), as_array(desired), info)

    agent = filled(Kitchen)
    obs, _, rewards, _ = replayed(agent)
    is_met = is_near(as_array(obs["achieved_goal"]), as_array(obs["desired_goal"]))
    assert is_met.mean() > 0.25
    np.testing.assert_allclose(rewards, is_met - 1.0, atol=1e-6)
    assert TRPO("MlpPolicy", Kitchen(), learning_starts=64, **SMALL).learn(256).trainer.learner.relabeller.is_on


class Informed(Plane):
    """`compute_reward` reads a nested entry of `info`, which also holds a frame and a secret."""

    def info(self):
        return {"task": {"radius": RADIUS, "token": "s3cr3t"}, "frame": np.ones((84, 84, 3), np.uint8)}

    def compute_reward(self, achieved, desired, info):
        return float(np.linalg.norm(achieved - desired) < info["task"]["radius"]) - 1


def test_only_the_info_that_compute_reward_reads_is_stored_and_it_survives_saving(tmp_path):
    agent = filled(Informed)
    buffer = agent.trainer.buffer
    assert list(buffer.read("infos", buffer.recent[-1]).ravel()) == [{"task": {"radius": RADIUS}}] * 256
    assert buffer.capacity == 1_000_000
    agent.save_replay_buffer(tmp_path / "replay")
    (saved,) = tmp_path.iterdir()
    assert saved.stat().st_size < 200_000

    resumed = filled(Informed, 4, n_steps=1)
    resumed.load_replay_buffer(tmp_path / "replay")
    assert resumed.trainer.buffer.read("infos", np.array([0]))[0] == {"task": {"radius": RADIUS}}
    require_the_plain_outcomes(resumed, False)


@pytest.mark.parametrize("read", [lambda info: info["crashed"], lambda info: info.get("crashed")], ids=["key", "get"])
def test_a_flag_that_is_false_throughout_the_first_rollout_is_stored(read):
    class Crashing(Plane):
        def info(self):
            return {"crashed": False, "unread": 0}

        def compute_reward(self, achieved, desired, info):
            return -5.0 if read(info) else super().compute_reward(achieved, desired, info)

    assert filled(Crashing, 256).trainer.learner.relabeller.entries.read == (("crashed",),)


def test_demonstrations_without_infos_are_replayed_with_their_own_goals(monkeypatch):
    monkeypatch.setattr("curvrl.agents.imitation.cloning._MOST_CHECKS", 1)
    points = np.float32(np.random.default_rng(0).uniform(-1, 1, (2, 200, 2)))
    obs = {"observation": points[0], "achieved_goal": points[0], "desired_goal": points[1]}
    ends = np.arange(200) % 10 == 9
    demonstrations = {f"observations/{key}": value for key, value in obs.items()}
    demonstrations |= {"actions": np.zeros((200, 3)), "rewards": -np.ones(200), "truncations": ends}
    agent = TRPO("MlpPolicy", make_vec_env(Informed, 4, 0, workers=1), learning_starts=64, **SMALL)
    agent.imitate(demonstrations).learn(512)
    assert agent.trainer.learner.relabeller.is_on and "train/value_loss" in agent.trainer.learner.stats


def test_a_task_is_learned_under_wrappers_that_add_to_its_reward_and_charge_for_an_action():
    env = make_vec_env(
        lambda: BoostCharge(wrappers.TransformReward(Plane(), lambda reward: reward + 1)), 8, 0, workers=1
    )
    agent = TRPO("MlpPolicy", env, **SMALL).learn(4000)
    assert agent.trainer.learner.relabeller.is_on
    assert evaluate_policy(agent, env, 40)[0] > 6.5  # of 10 steps, about 3 are spent on the way
