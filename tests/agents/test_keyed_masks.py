"""An `action_mask` in the observation or the info, and Safety-Gymnasium's step, from the agent's side."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env as sb3_make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from toy_envs import Point

from curvrl.agents import TRPO
from curvrl.envs import make_vec_env
from curvrl.envs.source import Source
from curvrl.runs.run.evaluation import evaluate

LEGAL = np.eye(4, dtype=np.float32)


class Turns(gym.Env):
    """Only the action that equals the step within the episode is legal. Episodes are truncated after three steps."""

    action_space = spaces.Discrete(4)

    def __init__(self, place="observation"):
        self.place = place
        keys = ["x", "action_mask"] if place == "observation" else ["x"]
        self.observation_space = spaces.Dict({key: spaces.Box(0, 1, (4,)) for key in keys})

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return self.show()

    def step(self, action):
        assert action == self.age
        self.age += 1
        observation, info = self.show()
        return observation, 1.0, False, self.age == 3, info

    def show(self):
        parts = {"x": np.zeros(4, np.float32), "action_mask": LEGAL[self.age]}
        info = {"action_mask": LEGAL[self.age]} if self.place == "info" else {}
        return {key: parts[key] for key in self.observation_space}, info


ENVS = {
    "an instance": Turns,
    "ours": lambda place: make_vec_env(Turns, 2, workers=1, env_kwargs={"place": place}),
    "SB3's": lambda place: sb3_make_vec_env(Turns, 2, env_kwargs={"place": place}),
    "normalised": lambda place: VecNormalize(sb3_make_vec_env(Turns, 2, env_kwargs={"place": place})),
}
BATCH = {"x": np.zeros((4, 4), np.float32), "action_mask": LEGAL}


def new_agent(env, **settings):
    return TRPO("MultiInputPolicy", env, n_steps=9, seed=0, **{"gradient": "score"} | settings)


@pytest.mark.parametrize("place", ["observation", "info"])
@pytest.mark.parametrize("kind", ENVS)
def test_training_obeys_the_key_and_stores_the_mask_of_a_truncated_episodes_end(kind, place):
    buffer = new_agent(ENVS[kind](place), gradient="pathwise").learn(18).trainer.buffer
    stored_masks = buffer.columns["masks"]
    only_last_action = (stored_masks == LEGAL[3]).all(-1)  # which is legal only in an episode's last observation
    assert only_last_action.sum() == 6


@pytest.mark.filterwarnings("ignore:Training and eval env")
@pytest.mark.parametrize("kind", ENVS)
def test_predict_reads_the_observations_mask_so_that_sb3s_evaluation_is_legal(kind, tmp_path):
    callback = EvalCallback(ENVS["normalised" if kind == "normalised" else "SB3's"]("observation"), eval_freq=9)
    new_agent(ENVS[kind]("observation")).learn(18, callback).save(tmp_path / "model")
    assert callback.last_mean_reward == 3
    agent = TRPO.load(tmp_path / "model")
    assert agent.predict(BATCH)[0].tolist() == [0, 1, 2, 3]
    assert agent.predict(BATCH, action_masks=LEGAL[::-1].copy())[0].tolist() == [3, 2, 1, 0]
    assert agent.predict({"x": LEGAL[0], "action_mask": np.zeros(4)})[0] in range(4)  # a terminal observation


@pytest.mark.parametrize("critic_only, name", [((), "action_mask"), (("action_mask",), "action_masks")])
def test_the_export_obeys_the_observations_mask(critic_only, name, tmp_path):
    new_agent(Turns(), critic_only=critic_only).export(tmp_path / "policy.onnx")
    inputs = {"x": BATCH["x"], name: LEGAL.astype(bool) if critic_only else LEGAL}
    assert onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)[0].tolist() == [0, 1, 2, 3]


def test_taxis_mask_is_obeyed_in_evaluation_and_asked_for_by_predict():
    taxi = next(name for name in gym.registry if name.startswith("Taxi-"))
    agent = TRPO("MlpPolicy", taxi, n_envs=1, n_steps=8, gradient="score", seed=0)
    with pytest.raises(ValueError, match="MaskableEvalCallback"):
        agent.learn(8, EvalCallback(sb3_make_vec_env(taxi)))
    with pytest.warns(UserWarning, match="Pass action_masks"):
        agent.predict(0)
    agent.policy.action_net.bias.data[5] = 100  # dropping off, which pays -10 where it is illegal
    source = Source.parse({"env": taxi, "env_options": {"max_episode_steps": 5}})
    assert evaluate(agent, source, 2, 0)["mean_return"] == -5
    env = make_vec_env(taxi, seed=0, env_kwargs={"max_episode_steps": 5})
    env.reset()
    assert evaluate_with_masks(agent, env, 2)[0] == -5


@pytest.mark.parametrize("make", [lambda env: env(), lambda env: make_vec_env(env), sb3_make_vec_env])
def test_a_method_goes_before_the_key(make):
    class Both(Turns):
        def action_masks(self):
            return LEGAL[self.age]

        def show(self):
            return super().show()[0] | {"action_mask": np.ones(4, np.float32)}, {}

    agent = new_agent(make(Both)).learn(9)
    with pytest.warns(UserWarning, match="Pass action_masks"):
        agent.predict(BATCH)


def test_a_key_of_another_size_is_no_mask():
    class Other(Turns):
        action_space = spaces.Discrete(3)

        def step(self, action):
            return super().step(self.age)

    with pytest.warns(UserWarning, match="not used as a mask, because it is not 3 numbers"):
        agent = new_agent(Other()).learn(9)
    assert agent.predict(BATCH)[0].shape == (4,)


def test_a_format_3_model_that_ignored_the_key_acts_as_saved_until_it_gets_an_env():
    path = Path(__file__).parents[1] / "fixtures" / "format3" / "action_mask.zip"
    assert TRPO.load(path).predict(BATCH, deterministic=True)[0].tolist() == [1, 1, 0, 1]
    assert TRPO.load(path, Turns()).learn(9).predict(BATCH)[0].tolist() == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:The cost limit")
def test_an_instance_with_six_values_trains_under_a_cost_limit():
    class Safe(Point):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward, 2.0, *rest

    buffer = TRPO("MlpPolicy", Safe(), n_steps=8, cost_limit=1, seed=0).learn(8).trainer.buffer
    assert buffer.columns["costs"].sum() == 16
