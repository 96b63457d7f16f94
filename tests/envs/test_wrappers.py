import importlib
import pickle
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from scripted import collect
from stable_baselines3.common.monitor import Monitor

from curvrl.envs import make_vec_env
from curvrl.envs.factory import make_env
from curvrl.envs.making.wrappers import named_wrappers
from curvrl.errors import UserError


class Game(gym.Env):
    observation_space = action_space = spaces.Box(-99, 99, (1,))

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        info = {"level": 7, "even": self.age} if self.age % 2 == 0 else {}
        return np.float32([self.age]), 50.0, self.age == 12, False, info


class Lives(gym.Wrapper):
    """Clips rewards and ends an episode every 4 steps, while the game goes on."""

    is_over = True

    def reset(self, **keywords):
        return self.env.reset(**keywords) if self.is_over else (np.float32([self.unwrapped.age]), {})

    def step(self, action):
        observation, _, terminated, truncated, info = self.env.step(action)
        self.is_over = terminated or truncated
        return observation, 1.0, self.unwrapped.age % 4 == 0, truncated, info


def episodes(env, as_rollout=False):
    env.reset()
    if as_rollout:
        ended = [info for *_, info in collect(env, lambda *_: np.zeros((1, 1)), 24).endings]
    else:
        steps = [env.step(np.zeros((1, 1))) for _ in range(24)]
        ended = [infos[0] for _, _, dones, infos in steps if dones[0]]
    return [info.get("episode") for info in ended]


@pytest.mark.parametrize("as_rollout", [False, True])
@pytest.mark.parametrize("form", ["monitor", "gymnasium", "wrapper_class"])
def test_true_episodes_are_reported_from_beneath_the_wrappers(form, as_rollout):
    keywords = {"monitor_kwargs": {"info_keywords": ("level",)}}
    env = {
        "monitor": lambda: make_vec_env(lambda: Lives(Monitor(Game(), info_keywords=("level",))), info_keys=["even"]),
        "gymnasium": lambda: make_vec_env(
            lambda: Lives(gym.wrappers.RecordEpisodeStatistics(Game())), info_keys=["even"], **keywords
        ),
        "wrapper_class": lambda: make_vec_env(Game, wrapper_class=Lives, info_keys=["even", "absent"], **keywords),
    }[form]()
    reported = [
        episode and (episode["r"], episode["l"], episode["level"], episode["info"])
        for episode in episodes(env, as_rollout)
    ]
    assert reported == [None, None, (600, 12, 7, {"even": 7})] * 2


def test_a_limit_ends_the_true_episode_from_above_or_below_a_monitor():
    outer = make_vec_env(Game, wrapper_class=gym.wrappers.TimeLimit, wrapper_kwargs={"max_episode_steps": 6})
    assert [episode["r"] for episode in episodes(outer)] == [300] * 4 and outer.time_limit == 6
    inner = make_vec_env(lambda: Lives(Monitor(Game())), env_kwargs={"max_episode_steps": 6})
    assert [episode and episode["r"] for episode in episodes(inner)] == [None, 300] * 4


def test_wrapping_a_robot_keeps_its_observations_and_true_returns():
    wrapper = named_wrappers([{"gymnasium.wrappers:ClipReward": {"max_reward": -5}}])
    results = []
    for wrapper_class in (None, pickle.loads(pickle.dumps(wrapper))):
        with closing(make_vec_env("HopperBulletEnv-v0", 2, 0, workers=1, wrapper_class=wrapper_class)) as env:
            env.reset()
            steps = [env.step(np.full((2, 3), 0.5)) for _ in range(40)]
            assert (
                env.time_limit == 1000
                and env.env_is_wrapped(gym.wrappers.ClipReward) == [wrapper_class is not None] * 2
            )
        scores = [info["episode"]["r"] for step in steps for info in step[3] if "episode" in info]
        results.append(([step[0].tolist() for step in steps], scores))
    assert results[0] == results[1] and scores and max(step[1].max() for step in steps) == -5


class Showing(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space, show=None, reward=lambda: 0.0):
        self.observation_space = space
        self.show = show or space.sample
        self.reward = reward
        self.shown = []

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        self.shown.append(self.show())
        return self.shown[-1], self.reward(), False, False, {}


@pytest.mark.parametrize(
    "space, join",
    [
        (spaces.Box(-1, 1, (2,)), np.concatenate),
        (spaces.Box(0, 255, (40, 40, 3), np.uint8), np.dstack),
        (spaces.Box(0, 255, (3, 40, 40), np.uint8), np.concatenate),
        (spaces.Box(0, 255, (40, 40), np.uint8), np.dstack),
        (spaces.Discrete(50, start=-3), np.array),
        (spaces.MultiDiscrete([9, 30]), np.concatenate),
        (spaces.MultiBinary(5), np.concatenate),
    ],
)
def test_frames_are_stacked_oldest_first(space, join):
    space.seed(0)
    env = named_wrappers([], 3)(Showing(spaces.Dict({"part": space})))
    env.reset()
    stacked = env.step(0)[0]
    first, second = (frame["part"] for frame in env.unwrapped.shown)
    np.testing.assert_array_equal(stacked["part"], join([first, first, second]))
    assert stacked in env.observation_space


@pytest.mark.parametrize(
    "entries, message",
    [
        (["ClipReward"], "module:Class"),
        (["nowhere:Clip"], "Cannot load the wrapper"),
        (["gymnasium.wrappers:ClipRewards"], "Nearest: ClipReward"),
        (["gymnasium.wrappers:TimeLimit"], "max_episode_steps"),
        ([{"gymnasium.wrappers:ClipReward": {"maxreward": 1}}], "Nearest: max_reward"),
        (["gymnasium.wrappers:GrayscaleObservation"], "does not fit this environment"),
    ],
)
def test_an_invalid_wrapper_gives_a_clear_error(entries, message):
    with pytest.raises(UserError, match=message):
        make_vec_env("CartPole-v1", wrapper_class=named_wrappers(entries))


def test_minigrid_needs_one_wrapper():
    pytest.importorskip("minigrid")
    wrapper = named_wrappers(["minigrid.wrappers:ImgObsWrapper"])
    env = make_vec_env("minigrid:MiniGrid-Empty-5x5-v0", wrapper_class=wrapper)
    assert env.reset().shape == (1, 7, 7, 3)
    infos = [env.step(np.array([action]))[3][0] for action in (2, 2, 1, 2, 2)]
    assert infos[-1]["episode"]["r"] == pytest.approx(1 - 0.9 * 5 / 100)
    with pytest.raises(UserError, match="MissionSpace cannot be stacked"):
        make_vec_env("minigrid:MiniGrid-Empty-5x5-v0", wrapper_class=named_wrappers([], 2))


VECTOR = spaces.Box(-1, 1, (3,))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"space": VECTOR, "show": lambda: np.zeros(5)}, r"observation has shape \(5,\).* shape \(3,\)"),
        ({"space": spaces.Dict(a=VECTOR), "show": dict}, "lacks the part 'a'"),
        ({"space": spaces.Dict(a=VECTOR), "show": lambda: {"a": np.zeros(2)}}, r"observation\['a'\] has shape \(2,\)"),
        ({"space": VECTOR, "reward": lambda: np.zeros(2)}, r"reward has shape \(2,\), but it must be one number"),
    ],
)
def test_misshapen_observations_and_rewards_give_clear_errors(options, message):
    env = make_vec_env(Showing, 2, workers=1, env_kwargs=options)
    with pytest.raises(UserError, match=message):
        env.reset()
        env.step(np.zeros(2, int))


def test_scalar_observations_and_rewards_that_are_sometimes_arrays_work():
    rewards = iter([0, 0, np.float32([2]), 3.0])
    options = {"space": spaces.Box(0, 1, ()), "show": lambda: 0.5, "reward": lambda: next(rewards)}
    env = make_vec_env(Showing, 2, workers=1, env_kwargs=options)
    env.reset()
    assert [array.tolist() for array in env.step(np.zeros(2, int))[:2]] == [[0.5, 0.5], [2, 3]]


TOY = """
import gymnasium as gym, toy_envs
class Toy(toy_envs.Clock): ...
def make(ending="terminated"): return Toy(ending)
gym.register("Toy{0}-v0", f"{{__name__}}:Toy")
"""


@pytest.mark.parametrize(
    "name, workers",
    [("./toy_a.py:Toytoy_a-v0", 1), ("toy_b:make", 1), ("in here/toy_c.py:Toy", 1), ("./random.py:Toyrandom-v0", 2)],
)
def test_a_file_or_module_names_an_id_or_a_factory(name, workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "modules")
    where = name.partition(":")[0]
    path = tmp_path / (where if where.endswith(".py") else f"modules/{where}.py")
    path.parent.mkdir(exist_ok=True)
    path.write_text(TOY.format(path.stem))
    importlib.invalidate_caches()
    with closing(make_vec_env(name, 2, workers=workers, env_kwargs={"max_episode_steps": 2})) as env:
        env.reset()
        assert [env.step(np.zeros((2, 1)))[2].all() for _ in range(2)] == [False, True] and env.time_limit == 2
    with make_env(name) as env:
        assert isinstance(env.unwrapped, toy_envs.Clock)
    for wrong, message in [(f"{where}:maek", "Nearest: make"), ("./none.py:X", "no file"), ("toy.py", "after a colon")]:
        with pytest.raises(UserError, match=message):
            make_vec_env(wrong)
