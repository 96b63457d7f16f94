"""Motors, joints and floors against closed forms."""

import json

import numpy as np
import pybullet as p
import pytest
from toy_robots import in_both, joint, link, play, stilts, urdf, wheel, worlds

from curvrl.errors import UserError

PD = {"control": "pd", "stiffness": 20, "damping": 1}


@in_both
def test_a_mimic_joint_follows_and_takes_no_action(engine, tmp_path):
    slide = {"kind": "prismatic", "axis": "1 0 0", "velocity": 0.2}
    first = joint("first", "world", "left", lower=0, upper=0.04, **slide)
    mimic = '<mimic joint="first" multiplier="-2" offset="-0.01"/>'
    second = joint("second", "world", "right", lower=-0.1, upper=0, more=mimic, **slide)
    path = urdf(tmp_path, link("world", None), link("left", 0.1), link("right", 0.1), first, second)
    with worlds(path, engine, control="position") as robots:
        assert robots.action_space.shape == (1,) and robots.position("right")[0, 0] == pytest.approx(-0.01)
        assert play(robots, 1, 60)[:, 1].max() == pytest.approx(0.1, rel=0.02)  # the follower's top speed
        assert robots.position("right")[0, 0] == pytest.approx(-0.09, abs=1e-4)
        robots.set_angles(0, [0.01])
        assert robots.position("right")[0, 0] == pytest.approx(-0.03)
    with pytest.raises(UserError, match="'second' mimics 'first'"):
        worlds(path, engine, joints=["first", "second"])


@in_both
@pytest.mark.parametrize("inertia", [1e-4, 0.1])
@pytest.mark.parametrize(
    "settings", [{"control": "position"}, {"control": "velocity", "strength": 9}, {}, PD | {"reach": 3}], ids=str
)
def test_every_control_mode_respects_the_speed_and_position_limits(engine, inertia, settings, tmp_path):
    with worlds(wheel(tmp_path, inertia, velocity=1, lower=-1, upper=1), engine, **settings) as robots:
        angles, speeds = play(robots, 1, 90).T
    assert speeds.max() == pytest.approx(1, abs=0.01)
    assert angles.max() == pytest.approx(1, abs=0.005)


@in_both
@pytest.mark.parametrize(
    "settings", [{"control": "position"}, {"control": "velocity"}, {"strength": 50}, PD | {"reach": 3}], ids=str
)
def test_every_control_mode_respects_the_torque_limit(engine, settings, tmp_path):
    with worlds(wheel(tmp_path, effort=2), engine, **settings) as robots:
        assert play(robots, 1, 15)[-1, 1] == pytest.approx(2 / 0.5 * 0.25, rel=1e-3)


@in_both
@pytest.mark.parametrize("inertia", [1e-5, 0.02, 0.5])
def test_damping_slows_a_joint_of_any_weight(engine, inertia, tmp_path):
    with worlds(wheel(tmp_path, inertia, more='<dynamics damping="2"/>'), engine) as robots:
        expected = 1 / 2 * -np.expm1(-2 / inertia * np.arange(1, 31) / 60)
        np.testing.assert_allclose(play(robots, 0.1, 30)[:, 1], expected, atol=0.01)


@in_both
def test_friction_holds_a_joint_until_the_torque_exceeds_it(engine, tmp_path):
    with worlds(wheel(tmp_path, more='<dynamics friction="2"/>'), engine) as robots:
        assert abs(play(robots, 0.19, 30)[-1, 0]) < 1e-3
        assert play(robots, 0.3, 30)[-1, 1] == pytest.approx((3 - 2) / 0.5 * 0.5, rel=0.01)


@in_both
def test_a_joint_beyond_its_limit_comes_back(engine, tmp_path):
    with worlds(wheel(tmp_path, lower=-1, upper=1), engine) as robots:
        robots.set_angles(0, [1.3])
        assert play(robots, 0, 10)[-1, 0] < 1.01


@in_both
def test_pd_control_is_a_damped_spring_about_the_rest_pose(engine, tmp_path):
    with worlds(wheel(tmp_path), engine, **PD, rest_pose={"sp*": 0.8}, reach=0.2, substeps=16) as robots:
        time = np.arange(1, 61) / 60
        rate = np.sqrt(20 / 0.5 - 1)
        expected = 0.9 - 0.1 * np.exp(-time) * (np.cos(rate * time) + np.sin(rate * time) / rate)
        np.testing.assert_allclose(play(robots, 0.5, 60)[:, 0], expected, atol=1e-3)
        described = json.loads(json.dumps(robots.metadata["curvrl_robot"], allow_nan=False))
    expected = {"joints": ["spin"], "limits": [[-3, 3]], "control": "pd", "stiffness": [20], "damping": [1]}
    expected |= {"rest_pose": [0.8], "reach": [0.2], "torque_limits": [[-10, 10]], "step_seconds": 1 / 60}
    assert described.items() >= expected.items()


@in_both
def test_strong_gains_hold_a_light_link_still_at_the_right_sag(engine, tmp_path):
    arm = link("arm", 0.1, 1e-6, 'xyz="0.02 0 0"'), joint("lift", "world", "arm", axis="0 1 0")
    with worlds(urdf(tmp_path, link("world", None), *arm), engine, **PD) as robots:
        np.testing.assert_allclose(play(robots, 0, 60)[-2:], [[0.1 * 9.8 * 0.02 / 20, 0]] * 2, atol=1e-5)


def add_plane(self, client):
    self.floor = p.loadURDF("plane.urdf", physicsClientId=client)


@pytest.mark.parametrize(
    "engine, floor", [("pybullet", {"floor": True}), ("mujoco", {"floor": True}), ("pybullet", {"build": add_plane})]
)
def test_a_free_robot_starts_standing_on_the_floor(engine, floor, tmp_path):
    with worlds(stilts(tmp_path), engine, **PD, **floor) as robots:
        assert not robots.contacts("left", "right", "body").any()
        for _ in range(30):
            assert robots.position()[0, 2] == pytest.approx(0.5, abs=0.003)
            play(robots, 0, 1)
        assert robots.contacts("left", "right", "body").tolist() == [[True, True, False]]


@in_both
def test_a_robot_is_lowered_onto_the_floor_unless_start_places_it(engine, tmp_path):
    def start(self, world, random):
        self.set_angles(world, [1, 1])
        if world:
            self.place(world, (0, 0, world - 1))

    with worlds(stilts(tmp_path), engine, 3, floor=True, start=start) as robots:
        standing = 0.5 * np.cos(1) + 0.2 * np.sin(1)
        np.testing.assert_allclose(robots.position()[:, 2], [standing, standing, 1], atol=0.002)


@in_both
@pytest.mark.parametrize("friction, randomise", [(0.3, {}), (0.6, {"friction": 0.6})])
def test_a_sliding_robot_has_its_files_friction_or_the_one_drawn(engine, friction, randomise, tmp_path):
    sled = link("sled", shape='<box size="1 1 0.02"/>'), '<gazebo reference="sled"><mu1>0.3</mu1></gazebo>'
    path = urdf(tmp_path, *sled, link("fan"), joint("j", "sled", "fan"))
    with worlds(path, engine, floor=True, randomise=randomise) as robots:
        play(robots, 0, 10)
        robots.push(0, (3, 0, 0))
        play(robots, 0, 70)
        assert robots.position()[0, 0] == pytest.approx(3**2 / (2 * friction * 9.8), rel=0.05)
