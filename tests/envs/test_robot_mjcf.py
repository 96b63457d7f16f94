"""A task's settings change only what they name, and all else in an MJCF file keeps MuJoCo's meaning."""

import mujoco
import numpy as np
import pytest
from toy_robots import in_both, mjcf, play, worlds

from curvrl.envs.robots.files.reading import read_robot
from curvrl.errors import UserError

RADIANS = '<compiler angle="radian"/>'
UNIT_INERTIA = '<inertial pos="0 0 0" mass="1" diaginertia="1 1 1"/>'
# A free box that is 0.2 m high, with a joint for a task to drive.
BOX = f"""<body name="box" pos="0 0 0.5"><freejoint/><geom type="box" size="0.3 0.3 0.1" mass="5" friction="0.3"/>
  <body><joint name="j"/>{UNIT_INERTIA}</body></body>"""
MOTOR = '<actuator><motor joint="j" ctrlrange="-1 1"/></actuator>'


def run_in_mujoco(path, control, steps, keyframe=None):
    """Return MuJoCo's own model and data after `steps` physics steps under a constant control."""
    model = mujoco.MjModel.from_xml_path(str(path))
    data = mujoco.MjData(model)
    if keyframe:
        mujoco.mj_resetDataKeyframe(model, data, model.key(keyframe).id)
    data.ctrl = control
    for _ in range(steps):
        mujoco.mj_step(model, data)
    mujoco.mj_forward(model, data)
    return data


def two_arms(folder):
    bodies = "".join(
        f'<body name="{side}" pos="0 {y} 1"><joint name="{side}" range="-1 1"/>{UNIT_INERTIA}</body>'
        for side, y in (("left", 1), ("right", -1))
    )
    servos = "".join(
        f'<position joint="{side}" kp="100" kv="20" ctrlrange="-1 1" forcerange="-50 50"/>'
        for side in ("left", "right")
    )
    keyframe = '<keyframe><key name="home" qpos="0.2 -0.3"/></keyframe>'
    return mjcf(folder, bodies, f"{RADIANS}<actuator>{servos}</actuator>{keyframe}")


@in_both
@pytest.mark.parametrize(
    "settings",
    [{}, {"control": "position"}, {"control": "pd", "stiffness": 100, "damping": 20, "reach": 1, "rest_pose": 0}],
    ids=["actuators", "position", "pd"],
)
def test_both_of_two_driven_arms_belong_to_the_robot(engine, settings, tmp_path):
    with worlds(two_arms(tmp_path), engine, **settings) as robots:
        assert robots.metadata["curvrl_robot"]["joints"] == ["left", "right"]
        np.testing.assert_allclose(play(robots, [0.5, -0.7], 90)[-1], [0.5, -0.7, 0, 0], atol=2e-3)
        np.testing.assert_allclose(robots.position("right"), [[0, -1, 1]], atol=1e-6)


@in_both
def test_mass_keyframe_and_joints_cover_a_second_arm(engine, tmp_path):
    path = two_arms(tmp_path)
    assert read_robot(path).mass == 2
    settings = {"strength": 4, "rest_pose": "home", "randomise": {"mass": 2}, "step_seconds": 0.1}
    with worlds(path, engine, **settings) as robots:
        np.testing.assert_allclose(robots.angles, [[0.2, -0.3]])
        np.testing.assert_allclose(play(robots, 1, 1)[0, 2:], 4 / 2 * 0.1, rtol=1e-4)
    with worlds(path, engine, joints=["right"]) as robots:
        assert play(robots, 0.5, 90)[-1] == pytest.approx([0.5, 0], abs=2e-3)


def test_without_actuators_the_longest_trees_are_the_robot(tmp_path):
    arm = '<body><joint name="{0}1"/><joint name="{0}2" type="slide"/>' + UNIT_INERTIA + "</body>"
    door = f'<body><joint name="door"/>{UNIT_INERTIA}</body>'
    with worlds(mjcf(tmp_path, door + arm.format("a") + arm.format("b")), strength=1) as robots:
        assert robots.metadata["curvrl_robot"]["joints"] == ["a1", "a2", "b1", "b2"]


@in_both
@pytest.mark.parametrize("settings", [{}, {"strength": 1}], ids=["actuators", "torque"])
def test_a_servos_joint_hangs_free_if_joints_leaves_it_out(engine, settings, tmp_path):
    bodies = f"""<body><joint name="j"/>{UNIT_INERTIA}
      <body name="slider"><joint name="loose" type="slide" axis="0 0 1"/>{UNIT_INERTIA}</body></body>"""
    servos = '<position joint="j" kp="10" ctrlrange="-1 1"/><position joint="loose" kp="500" ctrlrange="-1 1"/>'
    path = mjcf(tmp_path, bodies, f"<actuator>{servos}</actuator>")
    with worlds(path, engine, joints=["j"], step_seconds=0.02, **settings) as robots:
        play(robots, 0, 25)
        assert robots.velocity("slider")[0, 2] == pytest.approx(-9.81 * 0.5, rel=1e-4)


def test_a_keyframe_sets_the_whole_state(tmp_path):
    bodies = f"""<geom type="plane" size="0 0 1"/>{BOX}
      <body name="ball" pos="2 0 1"><freejoint/><geom size="0.1"/></body>
      <body pos="4 0 1"><joint type="ball"/><geom size="0.1" pos="0.2 0 0"/></body>
      <body name="target" mocap="true"/>"""
    qpos = "1 2 0.27 0 0 0 1  0.4  3 0 0.6 1 0 0 0  0.6 0.8 0 0"
    more = f"""<actuator><general joint="j" ctrlrange="-1 1" dyntype="filter" dynprm="1"/></actuator>
      <keyframe><key name="home" qpos="{qpos}" qvel="{"0.1 " * 16}" act="0.7" mpos="5 6 7"/></keyframe>"""
    path = mjcf(tmp_path, bodies, more)
    expected = run_in_mujoco(path, 0.2, 160, "home")
    with worlds(path, rest_pose="home", floor=True) as robots:
        for _ in range(2):
            np.testing.assert_allclose(robots.position(), [[1, 2, 0.27]])
            np.testing.assert_allclose(robots.position("target"), [[5, 6, 7]])
            play(robots, 0.2, 20)
            np.testing.assert_allclose(robots.mujoco_batch().qpos[0], expected.qpos, atol=1e-9)
            robots.reset(0)


@in_both
@pytest.mark.parametrize("floor", [False, True])
def test_a_keyframe_places_and_moves_the_base(engine, floor, tmp_path):
    key = '<keyframe><key name="home" qpos="1 2 0.27 1 0 0 1  0.4" qvel="1 0 0 0.5 0 0  2"/></keyframe>'
    with worlds(mjcf(tmp_path, BOX, MOTOR + key), engine, rest_pose="home", floor=floor) as robots:
        play(robots, 1, 3)
        np.testing.assert_allclose(robots.reset(0)[0], [0.4, 2])
        np.testing.assert_allclose(robots.position(), [[1, 2, 0.27]], atol=1e-6)
        np.testing.assert_allclose(robots.orientation(), [[0, 0, 0.5**0.5, 0.5**0.5]], atol=1e-6)
        np.testing.assert_allclose(robots.velocity(), [[1, 0, 0, 0, 0.5, 0]], atol=1e-6)


@pytest.mark.parametrize("keeps_batch", [False, True])
def test_the_files_sensors_read_the_current_state(keeps_batch, tmp_path):
    bodies = f'<body><joint name="j"/>{UNIT_INERTIA}<site name="imu" pos="1 0 0"/></body>'
    sensors = '<sensor><jointpos joint="j"/><jointvel joint="j"/><accelerometer site="imu"/></sensor>'
    path = mjcf(tmp_path, bodies, MOTOR + sensors + '<keyframe><key name="bent" qpos="0.3"/></keyframe>')

    def setup(self):
        self.batch = self.mujoco_batch() if keeps_batch else None

    def start(self, world, random):
        self.set_angles(world, [0.3])

    def observe(self):
        return (self.batch or self.mujoco_batch()).sensordata.copy()

    with worlds(path, count=2, setup=setup, start=start, observe=observe) as robots:
        for _ in range(2):
            np.testing.assert_allclose(robots.reset(0)[0], [0.3, 0, 0, 0, 9.81], atol=1e-6)
            np.testing.assert_allclose(play(robots, 1, 5)[-1], run_in_mujoco(path, 1, 40, "bent").sensordata, atol=1e-9)


@in_both
@pytest.mark.parametrize("flag", ["constraint", "frictionloss"])
def test_servos_work_where_the_file_disables_constraints(engine, flag, tmp_path):
    bodies = f'<body><joint name="j" range="-1 1" frictionloss="500"/>{UNIT_INERTIA}</body>'
    path = mjcf(tmp_path, bodies, f'{RADIANS}<option integrator="RK4"><flag {flag}="disable"/></option>')
    with worlds(path, engine, control="position", strength=100) as robots:
        assert play(robots, 0.5, 60)[-1, 0] == pytest.approx(0.5, abs=1e-3)
    with worlds(path, engine, control="velocity", strength=1) as robots:
        assert play(robots, 0.5, 30)[-1, 1] == pytest.approx(0.5, abs=1e-3)


@in_both
@pytest.mark.parametrize("plane", ['contype="0" conaffinity="0"', 'contype="2" conaffinity="2"'])
def test_floor_adds_a_real_floor_where_the_files_plane_is_only_drawn(engine, plane, tmp_path):
    path = mjcf(tmp_path, f'<geom type="plane" size="1 1 1" {plane}/>{BOX}', MOTOR)
    with worlds(path, engine, floor=True) as robots:
        play(robots, 0, 30)
        assert robots.position()[0, 2] == pytest.approx(0.1, abs=0.002)
    with worlds(path, engine) as robots:
        play(robots, 0, 40)
        assert robots.position()[0, 2] < -1


@in_both
def test_a_floor_is_refused_where_the_file_disables_contacts(engine, tmp_path):
    with pytest.raises(UserError, match="disable contacts"):
        worlds(mjcf(tmp_path, BOX, MOTOR + '<option><flag contact="disable"/></option>'), engine, floor=True)


@in_both
@pytest.mark.parametrize("flag", ["limit", "gravity", "damper", "frictionloss", "constraint", "clampctrl"])
def test_a_disabled_feature_is_off_in_both_engines(engine, flag, tmp_path):
    resistance = {"damper": 'damping="50"', "frictionloss": 'frictionloss="50"'}.get(flag, "")
    limits = 'range="-0.1 0.1"' if flag in ("limit", "constraint") else ""
    bodies = f'<body><joint name="j" type="slide" axis="0 0 1" {resistance} {limits}/>{UNIT_INERTIA}</body>'
    path = mjcf(tmp_path, bodies, f'{MOTOR}<option><flag {flag}="disable"/></option>')
    expected = run_in_mujoco(path, -1, 240)
    with worlds(path, engine) as robots:
        np.testing.assert_allclose(play(robots, -1, 30)[-1], [*expected.qpos, *expected.qvel], rtol=1e-4)


@in_both
def test_contacts_are_sensed_where_the_file_disables_its_sensors(engine, tmp_path):
    more = '<option><flag sensor="disable"/></option><sensor><clock/></sensor>'
    with worlds(mjcf(tmp_path, BOX, MOTOR + more), engine, floor=True) as robots:
        play(robots, 0, 5)
        assert robots.contacts("box").all()
        assert engine == "pybullet" or robots.mujoco_batch().sensordata[0, 0] == 0


@pytest.mark.parametrize(
    "option", ['<option actuatorgroupdisable="2"/>', '<option><flag actuation="disable"/></option>']
)
def test_a_disabled_actuator_is_off_in_mujoco_and_refused_in_pybullet(option, tmp_path):
    motor = '<actuator><motor name="off" joint="j" group="2" ctrlrange="-1 1"/></actuator>'
    path = mjcf(tmp_path, f'<body><joint name="j"/>{UNIT_INERTIA}</body>', motor + option)
    with worlds(path, "mujoco") as robots:
        assert not play(robots, 1, 5).any()
    with pytest.raises(UserError, match="disables actuator 'off'"):
        worlds(path, "pybullet")


def test_randomising_changes_the_robot_and_not_the_objects_beside_it(tmp_path):
    crate = '<body name="crate" pos="0 3 0.1"><freejoint/><geom type="box" size="0.3 0.3 0.1" friction="0.5"/></body>'
    key = """<keyframe><key name="sliding" qpos="0 0 0.1 1 0 0 0  0  0 3 0.1 1 0 0 0"
      qvel="2 0 0 0 0 0  0  2 0 0 0 0 0"/></keyframe>"""
    path = mjcf(tmp_path, f'<geom type="plane" size="0 0 1" friction="0.1"/>{BOX}{crate}', MOTOR + key)
    expected = run_in_mujoco(path, 0, 480, "sliding")
    with worlds(path, rest_pose="sliding", randomise={"friction": 0.8, "mass": 2}) as robots:
        play(robots, 0, 60)
        np.testing.assert_allclose(robots.position("crate")[0], expected.body("crate").xpos, atol=1e-4)
        assert robots.position()[0, 0] == pytest.approx(2**2 / (2 * 0.8 * 9.81), rel=0.1)


@pytest.mark.parametrize(
    "bodies, more, name",
    [
        ('<geom name="table" type="box" size="1 1 1"/>', "", "the scenery 'table'"),
        ('<body><freejoint name="toy"/><geom size="0.1"/></body>', "", "second tree, with 'toy'"),
        ("", '<option density="1000"/>', "a fluid"),
        ("", '<equality><joint name="lock" joint1="j"/></equality>', "the constraint 'lock'"),
        ("", '<option><flag override="enable"/></option>', "the flag 'override'"),
    ],
)
def test_pybullet_refuses_by_name_what_it_lacks(bodies, more, name, tmp_path):
    with pytest.raises(UserError, match=name):
        worlds(mjcf(tmp_path, BOX + bodies, MOTOR + more), "pybullet")
