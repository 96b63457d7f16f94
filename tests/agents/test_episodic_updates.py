"""With `train_freq` in episodes, the agent learns only between episodes."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from curvrl.agents import TRPO
from curvrl.agents.trainer import Trainer
from curvrl.envs import make_vec_env
from curvrl.runs.run.recorder import Recorder

SMALL = {"actor_layers": (4,), "critic_layers": (4,), "batch_size": 16, "seed": 0}
LEARNERS = {"score": {"gradient": "score", "n_steps": 16}, "pathwise": {"learning_starts": 1, "actor_starts": 1}}
EPISODIC = SMALL | {"train_freq": (1, "episode")}
events = []


class Rig(gym.Env):
    """Its episodes take the `lengths` in turn, and it notes each reset, step and ending in `events`."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, lengths=(7, 30, 12)):
        self.lengths = lengths
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        events.append("reset")
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        has_ended = self.age == self.lengths[self.episodes % len(self.lengths)]
        self.episodes += has_ended
        events.append("end" if has_ended else "step")
        return np.float32([self.age]), float(action[0]), has_ended, False, {"cost": float(action[0] + 1)}


gym.register("EpisodicRig-v0", Rig)


@pytest.fixture(autouse=True)
def noted_updates(monkeypatch):
    """Notes in `events` all else that takes time: updates, and a run's checkpoints."""

    def note(owner, name, event):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: events.append(event) or method(*arguments))

    events.clear()
    note(Trainer, "update_with", "update")
    note(Recorder, "_write_checkpoint", "checkpoint")


def assert_no_episode_was_interrupted():
    assert "update" in events and events[-1] != "step"
    assert {after for before, after in itertools.pairwise(events) if before == "step"} <= {"step", "end"}


def steps_at_updates():
    steps = np.cumsum([event in ("step", "end") for event in events])
    return steps[np.array(events) == "update"].tolist()


@pytest.mark.parametrize(
    "make",
    [lambda: "EpisodicRig-v0", Rig, lambda: DummyVecEnv([Rig]), lambda: make_vec_env(Rig, 1, workers=1)],
    ids=["id", "Env", "DummyVecEnv", "make_vec_env"],
)
@pytest.mark.parametrize(("gradient", "expected"), [("pathwise", [7, 37, 49, 56, 86]), ("score", [37, 56, 86])])
def test_updates_come_only_between_episodes(make, gradient, expected):
    agent = TRPO("MlpPolicy", make(), **EPISODIC, **LEARNERS[gradient]).learn(60)
    assert_no_episode_was_interrupted()
    assert steps_at_updates() == expected and agent.num_timesteps == 86


@pytest.mark.parametrize(
    ("lengths", "episodes", "steps", "expected"),
    [((10,), 3, 70, [30, 60, 70]), ((100,), 5, 10, [100]), ((700,), 1, 10, [700]), ((1,), 2, 4, [2, 4])],
)
def test_a_run_ends_with_the_episode_that_reaches_its_steps(lengths, episodes, steps, expected):
    train_freq = TrainFreq(episodes, TrainFrequencyUnit.EPISODE)
    TRPO("MlpPolicy", Rig(lengths), train_freq=tuple(train_freq), **SMALL, **LEARNERS["pathwise"]).learn(steps)
    assert_no_episode_was_interrupted()
    assert steps_at_updates() == expected


@pytest.mark.parametrize(("arguments", "expected"), [({"gradient_steps": -1}, 120), ({"update_ratio": 0.25}, 30)])
def test_the_critics_steps_follow_the_episodes_length(arguments, expected):
    agent = TRPO("MlpPolicy", Rig((20, 40)), **EPISODIC, **LEARNERS["pathwise"], **arguments).learn(120)
    assert agent.policy.optimizer.provider.state_dict()["step"] == expected


@pytest.mark.parametrize("reads_steps", [False, True])
def test_a_vec_normalize_and_callbacks_see_each_step_once(reads_steps):
    class Counting(BaseCallback):
        needs_each_step = reads_steps

        def _on_step(self):
            return True

    env = VecNormalize(DummyVecEnv([Rig]))
    callback = Counting()
    TRPO("MlpPolicy", env, **EPISODIC, **LEARNERS["score"]).learn(60, callback)
    assert callback.n_calls == 86 and env.ret_rms.count == pytest.approx(86, abs=0.01)


@pytest.mark.filterwarnings("ignore:The cost limit")
def test_a_cost_limits_calibration_also_waits_for_the_episodes_end():
    settings = EPISODIC | LEARNERS["score"] | {"n_steps": 400}
    agent = TRPO("MlpPolicy", Rig(), cost_limit=10, **settings).learn(14_000)
    assert agent.trainer.cost_limit.calibration.has_ended
    assert_no_episode_was_interrupted()


def test_an_episode_that_never_ends_is_an_error(monkeypatch):
    monkeypatch.setattr("curvrl.agents.collect.collector._LONGEST_EPISODE", 500)
    with pytest.raises(ValueError, match=r"has not ended in 500 steps.*max_episode_steps"):
        TRPO("MlpPolicy", Rig((0,)), **EPISODIC).learn(10)


def test_several_environments_are_refused(curvrl):
    message = "need one environment, not 2"
    with pytest.raises(ValueError, match=message):
        TRPO("MlpPolicy", DummyVecEnv([Rig] * 2), **EPISODIC)
    with pytest.raises(ValueError, match=message):
        TRPO("MlpPolicy", "EpisodicRig-v0", n_envs=2, **EPISODIC)
    agent = TRPO("MlpPolicy", DummyVecEnv([Rig] * 2), **SMALL)
    agent.episodes_per_update = 1
    with pytest.raises(ValueError, match=message):
        agent.learn(10)
    assert "--n-envs 1" in curvrl("train --env toy_envs:Point --episodes-per-update 1 --workers 1 --out run", 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train_freq": (1, "episode"), "gradient_steps": 5}, "can only be -1. Give update_ratio"),
        ({"episodes_per_update": 1, "gradient_steps": 5}, "can only be -1. Give update_ratio"),
        ({"episodes_per_update": 1, "train_freq": 4}, "Give one"),
        ({"train_freq": (0, "episode")}, "must be a positive number"),
        ({"train_freq": (1, "episodes")}, "must be a positive number"),
    ],
)
def test_arguments_that_cannot_be_honoured_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        TRPO("MlpPolicy", Rig(), **arguments)


@pytest.mark.filterwarnings("ignore:A zip holds no replay")
@pytest.mark.parametrize("gradient", LEARNERS)
def test_a_loaded_model_keeps_the_setting_or_takes_it_on(gradient, tmp_path):
    TRPO("MlpPolicy", Rig(), **EPISODIC, **LEARNERS[gradient]).learn(30).save(tmp_path / "device")
    agent = TRPO.load(tmp_path / "device", Rig()).learn(30, reset_num_timesteps=False)
    assert_no_episode_was_interrupted()
    assert agent.num_timesteps == 2 * 37

    TRPO("MlpPolicy", DummyVecEnv([Rig] * 2), **SMALL, **LEARNERS[gradient]).learn(1).save(tmp_path / "simulated")
    events.clear()
    TRPO.load(tmp_path / "simulated", Rig(), train_freq=(1, "episode")).learn(30)
    assert_no_episode_was_interrupted()


@pytest.mark.filterwarnings("error:With one environment")
@pytest.mark.parametrize("learner", ["--gradient score --n-steps 16", "--learning-starts 1 --actor-starts 1"])
def test_a_runs_evaluations_and_checkpoints_interrupt_no_episode(learner, curvrl, monkeypatch):
    monkeypatch.setattr("curvrl.runs.run.recorder.CHECKPOINT_SECONDS", 0)
    networks = "--actor-layers 4 --critic-layers 4 --batch-size 16"
    recording = "--eval-every 20 --eval-episodes 2 --keep-every 40"
    curvrl(f"train --env EpisodicRig-v0 --n-envs 1 --episodes-per-update 1 {learner} {networks} {recording} "
           "--steps 60 --out run")  # fmt: skip
    updates = events.count("update")
    curvrl("train --resume run --steps 200")
    assert events.count("update") > updates and "checkpoint" in events
    assert_no_episode_was_interrupted()
