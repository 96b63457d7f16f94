import os
import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pybullet as p
import pytest
from stable_baselines3.common.vec_env import VecVideoRecorder

from curvrl.envs import RobotWorlds, make_vec_env
from curvrl.envs.factory import make_env
from curvrl.errors import UserError

TIP = "lbr_iiwa_link_7"


class Arm(RobotWorlds):
    model = "kuka_iiwa/model.urdf"
    fixed_base = True
    control = "velocity"
    strength = 0.5
    max_episode_steps = 30

    def observe(self):
        return np.hstack([self.angles, self.speeds, self.position(TIP)])

    def reward(self, actions):
        return self.velocity(TIP)[:, 2]

    def succeeded(self):
        return self.angles[:, 0] > 0


def arm(**changes):
    return type("Arm", (Arm,), changes)


def test_velocity_control_readings_and_success():
    with closing(make_vec_env(Arm, 2, workers=1)) as env:
        start = env.reset()
        np.testing.assert_allclose(start[:, 14:], [[0, 0, 1.261]] * 2, atol=1e-6)  # the sum of the links' lengths
        actions = np.outer([1, -4], [1, 1, 0, 0, 0, 0, 0])
        infos = [env.step(actions)[3] for _ in range(30)][-1]
    angle = 0.25
    reach = 1.261 - 0.36  # the second joint is 0.36 m up
    tip = reach * np.sin(angle) * np.cos(angle), reach * np.sin(angle) ** 2, 0.36 + reach * np.cos(angle)
    expected = [angle, angle, *[0] * 5, 0.5, 0.5, *[0] * 5, *tip]
    np.testing.assert_allclose(infos[0]["terminal_observation"], expected, atol=0.01)
    assert infos[0]["episode"]["r"] / 60 == pytest.approx(tip[2] - 1.261, abs=0.002)
    assert [info["is_success"] for info in infos] == [True, False]
    assert infos[1]["terminal_observation"][0] == pytest.approx(-angle, abs=0.01)


def test_position_control_spans_the_limits_of_a_single_environment():
    with make_env(arm(control="position", strength=None), max_episode_steps=40) as env:
        env.reset()
        observation, _, _, truncated, _ = [env.step(np.full(7, 0.25)) for _ in range(40)][-1]
        np.testing.assert_allclose(observation[:7], env.unwrapped.limits[:, 1] / 4, atol=0.01)
        assert truncated and env.render().shape == (240, 320, 3)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"model": "kuka.urdf"}, "no file 'kuka.urdf'"),
        ({"model": "duck.obj", "fixed_base": False}, "neither URDF"),
        ({"joints": ["joint_1"]}, "Nearest: lbr_iiwa_joint_1"),
        ({"strength": [1, 2]}, "one number, or 7"),
        ({"model": "mjcf/hopper.xml", "fixed_base": False}, 'set reader = "pybullet"'),
        ({"model": "mjcf/hopper.xml", "fixed_base": False, "strength": None, "reader": "pybullet"}, "set strength"),
        ({"observe": lambda self: self.position("link_7")}, "Nearest: lbr_iiwa_link_7"),
        ({"observe": lambda self: self.angles[0]}, "a row for each world"),
        (
            {"build": lambda self, client: p.loadURDF("plane.urdf")},
            "pass its physicsClientId in every call. In a RobotWorlds",
        ),
    ],
)
def test_a_mistake_in_the_description_is_named(changes, message):
    with pytest.raises(UserError, match=message):
        make_vec_env(arm(**changes))


def test_env_kwargs_reach_the_task_and_can_raise_the_time_limit():
    class Slow(Arm):
        def __init__(self, count, speed=1, **options):
            self.strength = speed
            super().__init__(count, **options)

    with closing(make_vec_env(Slow, env_kwargs={"speed": 0.1, "max_episode_steps": 90})) as env:
        env.reset()
        assert env.step(np.ones((1, 7)))[0][0, 7] == pytest.approx(0.1, abs=1e-3)
        assert env.time_limit == 90 and env.render_mode == "rgb_array"


def test_attributes_and_methods_reach_one_robot():
    with closing(make_vec_env("HopperBulletEnv-v0", 4, 0, workers=1)) as env:
        env.set_attr("max_episode_steps", 5, indices=0)
        assert env.get_attr("max_episode_steps") == [5, 1000, 1000, 1000]
        env.reset()
        assert [env.step(np.zeros((4, 3)))[2].tolist() for _ in range(5)][-1] == [True, False, False, False]
        (first, _), (second, _) = env.env_method("reset", seed=3, indices=[3, 1])
        np.testing.assert_array_equal(first, second)
        assert env.env_method("render", indices=2)[0].shape == (240, 320, 3)
        with pytest.raises(UserError, match="share 'step_seconds'"):
            env.set_attr("step_seconds", 1, indices=0)


def test_the_video_recorder_takes_an_id(tmp_path, monkeypatch):
    pytest.importorskip("pygame")
    monkeypatch.setitem(sys.modules, "moviepy", sys)  # needed only to write the file
    with closing(make_vec_env("CartPole-v1")) as env:
        recorder = VecVideoRecorder(env, str(tmp_path), lambda step: step == 0)
        recorder.reset()
    frames = recorder.recorded_frames
    recorder.recorded_frames = []
    assert frames[0].shape == (400, 600, 3) and recorder.frames_per_sec == 50


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere there is always a display")
@pytest.mark.parametrize("env_id", ["AntBulletEnv-v0", "curvrl/Basketball-v0"])
def test_without_a_display_a_window_is_refused(env_id, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    with pytest.raises(UserError, match="--video"):
        make_vec_env(env_id, env_kwargs={"render_mode": "human"})


WATCH = """
import contextlib, numpy as np, pybullet
from curvrl.envs.robots import bullet
from curvrl.envs.factory import make_env
for name in ("HopperBulletEnv-v0", "curvrl/Basketball-v0"):
    with make_env(name, render_mode="human") as shown, make_env(name, render_mode="rgb_array") as hidden:
        assert pybullet.getConnectionInfo(1)["connectionMethod"] == pybullet.GUI
        np.testing.assert_array_equal(shown.reset(seed=0)[0], hidden.reset(seed=0)[0])
        action = np.full(shown.action_space.shape, 0.1, np.float32)
        np.testing.assert_array_equal(shown.step(action)[0], hidden.step(action)[0])
    bullet._checked_display = contextlib.nullcontext  # once is enough
"""


@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="needs Xvfb")
@pytest.mark.slow
def test_a_window_does_not_change_the_simulation():
    command = ["xvfb-run", "-a", "-s", "-screen 0 160x120x24 -noreset", sys.executable, "-c", WATCH]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"LP_NUM_THREADS": "1"})
    assert result.returncode == 0, result.stderr
