"""Randomising, noise, named rewards, and settings that change."""

import pickle
from contextlib import closing

import numpy as np
import pytest
from toy_robots import GYMNASIUM, JointStateTask, in_both, mjcf, play, stilts, task, wheel, worlds

from curvrl.envs import make_vec_env
from curvrl.envs.factory import make_env
from curvrl.errors import UserError


@in_both
def test_each_episode_draws_its_mass_strength_and_delay(engine, tmp_path):
    randomise = {"mass": (0.5, 2), "strength": (0.5, 1.5), "delay": (0, 2)}
    with worlds(wheel(tmp_path), engine, 2, randomise=randomise) as robots:
        draws = []
        for seed in range(24):
            robots.reset(0, seed)
            mass, strength, delay = (robots.randomised(name)[0] for name in randomise)
            expected = strength / (0.5 * mass) * (np.arange(1, 5) - delay).clip(0) / 60
            np.testing.assert_allclose(play(robots, 0.1, 4)[:, 1], expected, rtol=1e-4)
            draws.append((mass, strength, delay))
        masses, strengths, delays = np.transpose(draws)
        assert (
            set(delays) == {0, 1, 2} and 0.5 < masses.min() < 0.8 < 1.7 < masses.max() < 2 and np.ptp(strengths) > 0.7
        )
        robots.randomise = {}
        robots.reset(0)
        assert play(robots, 0.1, 1)[0, 1] == pytest.approx(2 / 60, rel=1e-4)


def test_the_strength_of_a_files_actuators_is_drawn_too(tmp_path):
    motor = '<actuator><motor joint="j" ctrlrange="-1 1" forcerange="-1 1"/></actuator>'
    path = mjcf(tmp_path, '<body><joint name="j"/><inertial pos="0 0 0" mass="1" diaginertia="1 1 1"/></body>', motor)
    with worlds(path, randomise={"strength": 1.5, "mass": 3}, step_seconds=0.1) as robots:
        assert play(robots, 1, 1)[0, 1] == pytest.approx(0.05)


class RandomisedTask(JointStateTask):
    """A task with every kind of randomisation, short episodes, dict observations and named reward terms."""

    floor = True
    control = "pd"
    stiffness = 20
    damping = 0.5
    randomise = {"mass": (0.8, 1.2), "friction": (0.5, 1.2), "strength": (0.8, 1.2), "delay": (0, 2)}  # noqa: RUF012
    pushes = {"every": 0.1, "speed": 0.3}  # noqa: RUF012

    def start(self, world, random):
        self.max_episode_steps[world] = random.integers(3, 9)

    def observe(self):
        truth = np.hstack([self.local_velocity(), self.gravity(), self.contacts("left"), self.last_action()])
        return {"sensed": self.noisy(truth, 0.1), "truth": truth}

    def reward(self, actions):
        return {"alive": 1, "jerk": -np.abs(actions - self.last_action(1)).sum(axis=1)}


@in_both
def test_a_seeded_env_is_the_same_alone_in_a_batch_and_after_other_episodes(engine, tmp_path):
    def run(robots, index):
        observations = [robots.reset(index, seed=5)[0]["sensed"]]
        for action in np.random.default_rng(0).uniform(-1, 1, (30, 2)):
            step = robots.step([action] * robots.count)
            observations.append(step.observations["sensed"][index])
            starts = robots.reset_ended(step.truncated.nonzero()[0].tolist())
            if index in starts:
                observations.append(starts[index][0]["sensed"])
        return np.vstack(observations)

    task_class = type("RandomisedTask", (RandomisedTask,), {"model": stilts(tmp_path)})
    with closing(task_class(1, engine=engine)) as alone, closing(task_class(3, engine=engine)) as batch:
        expected = run(alone, 0)
        np.testing.assert_array_equal(run(batch, 1), expected)
        np.testing.assert_array_equal(run(alone, 0), expected)


def test_dicts_noise_last_actions_and_named_rewards(tmp_path):
    task_class = type("RandomisedTask", (RandomisedTask,), {"model": stilts(tmp_path)})
    with closing(make_vec_env(task_class, 8, 0, workers=1, env_kwargs={"engine": "mujoco"})) as env:
        assert env.get_attr("engine")[0] == "mujoco" and env.observation_space["truth"].shape == (12,)
        assert not env.reset()["truth"][:, -2:].any()
        steps = [env.step(np.full((8, 2), 0.25)) for _ in range(30)]
        assert pickle.loads(pickle.dumps(env.get_attr("pushes")[0])) == RandomisedTask.pushes
    noise = np.array([obs["sensed"] - obs["truth"] for obs, *_ in steps])
    assert noise.std(axis=0).mean() == pytest.approx(0.1, rel=0.1) == noise.std(axis=1, ddof=1).mean()
    assert (steps[0][0]["truth"][:, -2:] == 0.25).all()
    episodes = [info["episode"] for *_, infos in steps for info in infos if "episode" in info]
    assert len(episodes) > 24
    for episode in episodes:
        assert episode["terms"] == {"alive": episode["l"], "jerk": -0.5} and episode["r"] == episode["l"] - 0.5


@in_both
@pytest.mark.filterwarnings("ignore:In a trial")  # one substep is quick, and no motor acts here
def test_pushes_come_as_often_and_as_hard_as_asked(engine, tmp_path):
    with worlds(stilts(tmp_path), engine, 2, pushes={"every": 0.1, "speed": 0.5}, substeps=1) as robots:
        robots.reset(0, 0)
        velocities = [robots.step(np.zeros((2, 2))) and robots.velocity()[0, :2] for _ in range(300)]
    kicks = np.linalg.norm(np.diff(velocities, axis=0), axis=1)
    assert 35 < (kicks > 1e-3).sum() < 65 and 0.45 < kicks.max() <= 0.5


def test_a_changed_setting_takes_effect_or_raises(tmp_path):
    path = wheel(tmp_path)

    def setting(name, value):
        return lambda self, *arguments: setattr(self, name, value)

    with make_env(task(path, setup=setting("strength", 3))) as env:
        env.reset()
        assert env.step([1])[0][1] == pytest.approx(3 / 0.5 / 60) and env.metadata["curvrl_robot"]["strength"] == [3]
    with closing(make_vec_env(task(path), 2, workers=1)) as env:
        env.set_attr("strength", 2)
        with pytest.raises(UserError, match="strength must be above 0"):
            env.set_attr("strength", -1)
        with pytest.raises(UserError, match="step_seconds is built into"):
            env.set_attr("step_seconds", 0.1)
        env.reset()
        assert env.step(np.ones((2, 1)))[0][1, 1] == pytest.approx(2 / 0.5 / 60)
        assert (env.get_attr("strength"), env.get_attr("step_seconds")) == ([2, 2], [1 / 60] * 2)
    with pytest.raises(UserError, match="Use randomise"):
        worlds(path, start=setting("strength", 3))
    with pytest.raises(UserError, match="step_seconds is built into"):
        worlds(path, setup=setting("step_seconds", 0.1))
    with worlds(path, strength=np.ones(1), randomise={"mass": 2}) as robots:
        with pytest.raises(ValueError, match="read-only"):
            robots.strength[0] = 2
        with pytest.raises(UserError, match="in place"):
            robots.randomise["mass"] = 3


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"engine": "bullet"}, "Nearest: pybullet"),
        ({"randomise": {"masses": (1, 2)}}, "Nearest: mass"),
        ({"randomise": {"mass": (-0.2, 0.2)}}, "above 0"),
        ({"randomise": {"delay": (0, 0.02)}}, "whole steps"),
        ({"randomize": {"mass": (1, 2)}}, "spelt randomise"),
        ({"pushes": 1}, "pushes must be as"),
        ({"control": "pd", "damping": 1}, "'left_hip'.*no stiffness"),
        ({"stiffness": 20, "damping": 1}, 'for control = "pd"'),
        ({"rest_pose": {"knee": 1}}, "Unknown driven joint in rest_pose 'knee'"),
        ({"rest_pose": {"left_hip": 45}}, "'left_hip' at 45, beyond"),
        ({"step_seconds": 0}, "step_seconds must be above 0"),
        ({"engine": "mujoco", "build": lambda self, client: None}, "floor = True"),
        ({"engine": "mujoco", "setup": lambda self: self.clients}, 'needs engine = "pybullet"'),
    ],
)
def test_a_mistake_in_a_setting_is_named(settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        task(stilts(tmp_path), **settings)(1)


def test_a_task_that_builds_stays_in_pybullet_and_mujoco_is_drawn_without_opengl():
    with worlds(GYMNASIUM / "hopper.xml", build=lambda self, client: None) as built, worlds(built.model) as plain:
        assert (built.engine, plain.engine) == ("pybullet", "mujoco")
        first = plain.render(0)
        expected = built.render(0)
        assert first.dtype == np.uint8 and np.abs(first.astype(int) - expected).mean() < 0.1
        play(plain, -1, 10)
        assert np.abs(plain.render(0).astype(int) - first).mean() > 0.3


def test_the_benchmark_robots_describe_their_motors_and_refuse_mujoco():
    with make_env("HopperBulletEnv-v0") as env:
        described = env.metadata["curvrl_robot"]
    assert described["joints"] == ["thigh_joint", "leg_joint", "foot_joint"] and described["strength"] == [75] * 3
    with pytest.raises(UserError, match="MuJoCo cannot run it"):
        make_env("HopperBulletEnv-v0", engine="mujoco")
