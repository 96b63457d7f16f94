"""Exporting, fine-tuning, filming and watching."""

import json
import sys

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from launch import weights
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn
from toy_envs import Cards, Clock, Echo, Point

from curvrl.agents import TRPO
from curvrl.envs import make_vec_env
from curvrl.envs.worlds.batches import map_arrays
from curvrl.errors import TrainingError, UserError
from curvrl.runs.policy import load_policy
from curvrl.runs.run.config_file import read_settings

TINY = "--gradient score --n-envs 2 --n-steps 8 --workers 1 --eval-episodes 0"
PROBE = np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32)
KINDS = {
    "an offset box in a VecNormalize": lambda: ("MlpPolicy", VecNormalize(make_vec_env(lambda: Point(0, 10))), {}),
    "pathwise": lambda: ("MlpPolicy", Point(0, 10), {"gradient": "pathwise"}),
    "masked discrete actions that start at 5": lambda: ("MlpPolicy", Cards(hands=2), {}),
    "a dict, and multi-discrete actions": lambda: ("MultiInputPolicy", Echo("multi-discrete", "dict"), {}),
    "an image, and a discrete action": lambda: ("CnnPolicy", Echo("discrete", "image"), {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_onnx_export_gives_the_same_actions_as_predict(kind, tmp_path):
    policy, env, settings = KINDS[kind]()
    space = env.observation_space
    agent = TRPO(policy, env, n_steps=8, seed=0, **{"gradient": "score"} | settings).learn(16)
    nn.init.normal_(agent.policy.action_net.weight)  # far enough from its start to be clipped
    agent.export(tmp_path / "policy.onnx")
    space.seed(1)
    raw_obs = map_arrays(lambda *rows: np.stack(rows), *(space.sample() for _ in range(7)))
    inputs = dict(raw_obs) if isinstance(raw_obs, dict) else {"observation": raw_obs}
    masks = {"action_masks": np.tile([[True, False, True, False]], (7, 2))} if "masked" in kind else {}
    agent_obs = env.normalize_obs(raw_obs) if isinstance(env, VecNormalize) else raw_obs
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    actions = session.run(None, inputs | masks)[0]
    np.testing.assert_allclose(
        actions, agent.predict(agent_obs, deterministic=True, **masks)[0], atol=1e-5, strict=True
    )
    assert type(env.action_space).__name__ in json.loads(session.get_modelmeta().custom_metadata_map["action_space"])
    model = onnx.load(tmp_path / "policy.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert model.ir_version <= 8  # onnxruntime 1.17 reads up to 9
    assert max(opset.version for opset in model.opset_import) <= 18  # and up to 20


def test_a_graph_that_is_wrong_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("curvrl.agents.files.export.predict", lambda *_, **__: (np.ones((64, 2)), None))
    with pytest.raises(TrainingError, match="not written"):
        TRPO("MlpPolicy", Point(), actor_layers=()).export(tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


class Offset(gym.Wrapper):
    """Adds 15 to actions in its `step`."""

    action_space = gym.spaces.Box(-5, 5, (2,))

    def step(self, action):
        return self.env.step(action + 15)


def wide_point():
    return Point(10, 20)


def offset_point():
    return Offset(wide_point())


def narrow_point():
    return Point(-5, 5)


def test_a_custom_step_is_exported_from_a_run_and_a_zip_needs_its_environment(curvrl, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    curvrl(f"train --env mine:offset_point --steps 16 {TINY} --out run")
    curvrl("export run --out policy.onnx")
    actions = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": PROBE})[0]
    np.testing.assert_allclose(actions, 15 + load_policy("run").predict(PROBE, deterministic=True)[0], atol=1e-5)
    assert onnx.load("policy.onnx").opset_import[0].version <= 16  # this graph has no newer operator

    TRPO("MlpPolicy", offset_point(), gradient="score").save("model.zip")
    message = curvrl("export model.zip --out other.onnx", status=2)
    assert "Offset" in message and "--env" in message
    assert "Offset" in curvrl("export model.zip --env mine:narrow_point --out other.onnx", status=2)
    assert "actions are" in curvrl("export model.zip --env toy_envs:Point --out other.onnx", status=2)
    assert not (tmp_path / "other.onnx").exists()
    curvrl("export model.zip --env mine:wide_point --wrappers mine:Offset --out other.onnx")
    actions = onnxruntime.InferenceSession("other.onnx").run(None, {"observation": PROBE})[0]
    np.testing.assert_allclose(actions, 15 + load_policy("model.zip").predict(PROBE, deterministic=True)[0], atol=1e-5)


def counted_point():
    """A `Point` whose observations are integers."""
    space = gym.spaces.Box(-900, 900, (2,), np.int64)
    return gym.wrappers.TransformObservation(Point(), lambda obs: np.int64(100 * obs), space)


@pytest.mark.parametrize(
    "bare, normalised",
    [
        ("Point", lambda: gym.wrappers.vector.NormalizeObservation(gym.vector.SyncVectorEnv([Point] * 2))),
        ("Point", lambda: DummyVecEnv([lambda: gym.wrappers.NormalizeObservation(Point())] * 2)),
        ("counted_point", lambda: DummyVecEnv([lambda: gym.wrappers.NormalizeObservation(counted_point())])),
    ],
)
def test_a_model_trained_under_a_normaliser_scores_the_same_without_it(curvrl, monkeypatch, bare, normalised):
    def make_normalised():
        return gym.wrappers.NormalizeObservation(make_bare())

    make_bare = globals()[bare]
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    monkeypatch.setitem(globals(), "make_normalised", make_normalised)
    agent = TRPO("MlpPolicy", normalised(), gradient="score", n_steps=16, seed=0).learn(64)
    nn.init.normal_(agent.policy.action_net.weight)
    agent.save("model.zip")
    scores = [curvrl(f"evaluate model.zip --env mine:{name} --json") for name in (bare, "make_normalised")]
    assert json.loads(scores[0])["mean_return"] == json.loads(scores[1])["mean_return"]
    TRPO.load("model.zip", make_vec_env(make_bare, 2, workers=1)).learn(32)
    assert "(3,)" in curvrl("evaluate model.zip --env Pendulum-v1", status=2)


def test_a_model_trained_under_a_frozen_normaliser_is_refused_without_it():
    env = gym.wrappers.NormalizeObservation(Point())
    env.update_running_mean = False
    with pytest.raises(UserError, match="this environment's space is"):
        TRPO("MlpPolicy", env, gradient="score").set_env(Point())


def test_a_run_starts_from_anothers_weights_and_statistics(curvrl, tmp_path):
    shape = "--actor-layers 5 --critic-activation relu"
    curvrl(f"train --env toy_envs:Point {shape} --steps 160 --keep-every 64 {TINY} --out a")
    assert {path.name for path in (tmp_path / "a").glob("step-*")} == {"step-64.ckpt", "step-128.ckpt"}
    no_learning = "--target-kl 1e-12 --n-critic-updates 0 --steps 16"
    curvrl(f"train --env toy_envs:Point --init-from a --provider cg {no_learning} {TINY} --out b")
    before = weights(tmp_path / "a")
    after = weights(tmp_path / "b")
    # The statistics go on from the earlier run's, and the actor's first layer makes up for their change.
    assert after["features_extractor.normaliser.count"] == pytest.approx(160 + 16)
    for name in before:
        if "normaliser" not in name and "policy_net.0." not in name:
            np.testing.assert_allclose(after[name], before[name], atol=1e-4)
    actions = (load_policy(tmp_path / run).predict(PROBE, deterministic=True)[0] for run in "ab")
    np.testing.assert_allclose(*actions, atol=1e-5)
    assert read_settings(tmp_path / "b/config.yaml")["critic_activation"] == "relu"

    changes = "--reset-noise --log-std-init 0.5 --critic-layers 3"
    curvrl(f"train --env toy_envs:Point --init-from a/step-64.ckpt {changes} {no_learning} {TINY} --out c")
    assert weights(tmp_path / "c")["log_std"] == pytest.approx([0.5, 0.5], abs=1e-4)
    message = curvrl(f"train --env Pendulum-v1 --init-from a {TINY} --out d", status=2)
    assert "(2,)" in message and "(3,)" in message and not (tmp_path / "d").exists()
    assert "need (5,)" in curvrl(f"train --env toy_envs:Point --init-from a --actor-layers 6 {TINY}", status=2)


def test_a_run_starts_from_ppos_zip(curvrl, tmp_path):
    ppo = PPO("MlpPolicy", Point(), policy_kwargs={"net_arch": [4], "activation_fn": nn.ELU, "ortho_init": False})
    ppo.save(tmp_path / "ppo")
    curvrl(f"train --env toy_envs:Point --init-from ppo.zip --target-kl 1e-12 --steps 16 {TINY} --out run")
    actions = (model.predict(PROBE, deterministic=True)[0] for model in (ppo, load_policy(tmp_path / "run")))
    np.testing.assert_allclose(*actions, atol=1e-4)


class Drawn(Clock):
    """A `Clock` that renders random frames and gives the reward `pay` at every step."""

    metadata = {"render_modes": ["rgb_array", "human"], "render_fps": 2}  # noqa: RUF012

    def __init__(self, render_mode=None, modes=None, pay=1):
        super().__init__()
        self.render_mode = render_mode
        self.pay = pay
        self.metadata = {**self.metadata, "render_modes": modes or self.metadata["render_modes"]}

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.pay, *rest

    def render(self):
        return torch.randint(255, (64, 64, 3), dtype=torch.uint8).numpy()


@pytest.fixture
def drawn(curvrl, monkeypatch):
    monkeypatch.setitem(sys.modules, "drawn", sys.modules[__name__])
    curvrl(f"train --env drawn:Drawn --steps 1 {TINY} --out run")


def test_evaluation_takes_other_options_and_another_environment(curvrl, drawn):
    assert "12.0 ± 0.0" in curvrl("evaluate run --env-options pay=3")
    assert "4.0 ± 0.0" in curvrl("evaluate run --env toy_envs:Clock")


def test_watching_keeps_real_time_and_needs_a_display(curvrl, drawn, monkeypatch):
    pauses = []
    monkeypatch.setattr("curvrl.runs.run.evaluation.time.sleep", pauses.append)
    monkeypatch.setenv("DISPLAY", "unused")
    curvrl("evaluate run --watch --episodes 2")
    assert len(pauses) == 8 and 0 < min(pauses) <= max(pauses) <= 0.5
    monkeypatch.delenv("DISPLAY")
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    assert "--video" in curvrl("evaluate run --watch", status=2)


def test_an_environment_that_only_opens_a_window_has_no_video(curvrl, drawn):
    assert "Use --watch" in curvrl("evaluate run --video a.mp4 --env-options modes=[human]", status=2)


@pytest.mark.parametrize(
    "command", ["evaluate run --video a.mp4", "evaluate run --video a.gif", "train --resume run --steps 32"]
)
def test_a_write_that_fails_names_its_file(curvrl, drawn, tmp_path, command, files_limited_to):
    with files_limited_to(2000):
        message = curvrl(command, status=1)
    if "train" in command:
        assert "tfevents" in message or "latest.ckpt" in message
    else:
        assert command.split()[-1] in message
    assert not list(tmp_path.glob("a.*")) and load_policy(tmp_path / "run")
