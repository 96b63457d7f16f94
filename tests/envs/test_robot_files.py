"""The engines simulate the robot that the file defines, checked against MuJoCo's own readers or closed forms."""

import json
import warnings

import imageio.v3 as imageio
import mujoco
import numpy as np
import pybullet as p
import pytest
import trimesh
from scipy.spatial.transform import Rotation
from toy_robots import ENGINES, GYMNASIUM, in_both, joint, link, mjcf, play, read_by_mujoco, urdf, wheel, worlds

from curvrl.envs.robots.files.paths import DATA
from curvrl.envs.robots.files.reading import read_robot
from curvrl.errors import UserError

SHIPPED = ("a1/a1", "kuka_iiwa/model", "franka_panda/panda", "quadruped/spirit40", "cartpole", "racecar/racecar")


def random_tree(folder, seed):
    """Write a random URDF with branches, fixed and prismatic joints, tilted frames and full inertia tensors."""
    random = np.random.default_rng(seed)

    def text(values):
        return " ".join(map(str, values))

    def frame():
        return f'xyz="{text(random.uniform(-0.3, 0.3, 3))}" rpy="{text(random.uniform(-3, 3, 3))}"'

    parts = []
    for index in range(8):
        points = random.normal(0, 0.2, (5, 3))
        tensor = (points**2).sum() * np.eye(3) - points.T @ points
        moments = " ".join(f'i{"xyz"[a]}{"xyz"[b]}="{tensor[a, b]}"' for a in range(3) for b in range(a, 3))
        parts.append(link(f"l{index}", random.uniform(0.2, 3), moments, frame()))
        if index:
            kind = ("revolute", "prismatic", "fixed", "continuous")[(index + seed) % 4]
            parent = f"l{random.integers(index)}"
            axis = text(random.normal(size=3))
            parts.append(joint(f"j{index}", parent, f"l{index}", kind, axis, frame()))
    return urdf(folder, *random.permutation(parts))


def measured(robots, names):
    """Return the total mass, and the mass matrix of the named joints, as the engine itself has them."""
    if robots.engine == "mujoco":
        model = robots.mujoco_batch().get_model(0)
        data = robots.mujoco_batch().get_data(0)
        return model.body_mass.sum(), mass_matrix(model, data, names)
    body = robots.body
    client = robots.clients[0]
    infos = [p.getJointInfo(body, index, client) for index in range(p.getNumJoints(body, client))]
    movable = {info[1].decode(): info[0] for info in infos if info[2] != p.JOINT_FIXED}
    angles = [state[0] for state in p.getJointStates(body, list(movable.values()), client)]
    order = [list(movable).index(name) - len(movable) for name in names]
    mass = sum(p.getDynamicsInfo(body, index, client)[0] for index in range(-1, len(infos)))
    return mass, np.array(p.calculateMassMatrix(body, angles, physicsClientId=client))[np.ix_(order, order)]


def mass_matrix(model, data, names):
    mujoco.mj_fwdPosition(model, data)
    dofs = [model.joint(name).dofadr[0] for name in names]
    columns = np.zeros((model.nv, model.nv))
    for column, unit in zip(columns, np.eye(model.nv), strict=True):
        mujoco.mj_mulM(model, data, column, unit)
    return (columns - np.diag(model.dof_armature))[np.ix_(dofs, dofs)]


@pytest.mark.filterwarnings("ignore:.*urdf")
@pytest.mark.parametrize("source", [*range(4), *SHIPPED])
def test_both_engines_have_the_files_masses_and_frames(source, tmp_path):
    path = DATA / f"{source}.urdf" if isinstance(source, str) else random_tree(tmp_path, source)
    model = read_by_mujoco(path)
    random = np.random.default_rng(0)
    robot = read_robot(path)
    data = mujoco.MjData(model)
    names = list(robot.movable)
    for engine in ENGINES:
        with worlds(path, engine, strength=1) as robots:
            for _ in range(3):
                angles = random.uniform(*robots.limits.clip(-3, 3).T)
                robots.set_angles(0, angles)
                driven = dict(zip(robots.metadata["curvrl_robot"]["joints"], angles, strict=True))
                for name, angle in robot.with_followers(driven).items():
                    data.joint(name).qpos = angle
                mass, matrix = measured(robots, names)
                assert mass == pytest.approx(model.body_mass.sum(), abs=1e-4)
                np.testing.assert_allclose(matrix, mass_matrix(model, data, names), atol=1e-4)
                for name in robot.links:
                    np.testing.assert_allclose(robots.position(name)[0], data.body(name).xpos, atol=1e-4)
                    rotation = Rotation.from_quat(robots.orientation(name)[0]).as_matrix()
                    np.testing.assert_allclose(rotation.ravel(), data.body(name).xmat, atol=1e-4)


@in_both
def test_links_without_an_inertial_weigh_nothing_and_leave_the_base_free(engine, tmp_path):
    links = link("root", None), link("body", 1.5), link("arm", 0.5), link("camera", None, shape='<sphere radius="1"/>')
    welds = joint("a", "root", "body", "fixed", origin='xyz="1 0 0"'), joint("b", "arm", "camera", "fixed")
    with worlds(urdf(tmp_path, *links, *welds, joint("c", "body", "arm")), engine) as robots:
        assert measured(robots, ["c"])[0] == pytest.approx(2)
        play(robots, 0, 60)
        np.testing.assert_allclose(
            robots.velocity()[0], [0, 0, -9.8, 0, 0, 0], atol=1e-5
        )  # free fall, without air drag


@in_both
@pytest.mark.parametrize("inertia", [0.5, 'ixx="0.1" iyy="0.1" izz="0.5"'])
def test_acceleration_follows_the_files_inertia_even_an_impossible_one(engine, inertia, tmp_path):
    with warnings.catch_warnings(record=True) as caught, worlds(wheel(tmp_path, inertia), engine) as robots:
        assert play(robots, 0.1, 30)[-1, 1] == pytest.approx(1 / 0.5 * 0.5, rel=1e-4)
    expected = [] if inertia == 0.5 else [True]  # only the impossible inertia gets a warning
    assert ["'spin'" in str(warning.message) for warning in caught] == expected


@in_both
def test_sensors_read_the_links_own_frames(engine, tmp_path):
    base = link("base", 1e6, 1e6, 'xyz="0.5 0 0" rpy="0 0 1"')
    arm = link("arm", origin='xyz="1 0 0" rpy="1 0 0"'), joint("swing", "base", "arm", origin='xyz="0 0 1"')
    with worlds(urdf(tmp_path, base, *arm), engine, fixed_base=True, control="velocity", strength=1) as robots:
        np.testing.assert_allclose(
            np.hstack([robots.position("base"), robots.orientation()]), [[0] * 6 + [1]], atol=1e-6
        )
        play(robots, 1, 20)
        np.testing.assert_allclose(robots.velocity("arm"), [[0, 0, 0, 0, 0, 1]], atol=1e-4)
    with worlds(urdf(tmp_path, link("base", origin='xyz="0.5 0 0" rpy="0 0 1"'), *arm), engine) as robots:
        rotation = Rotation.from_rotvec([0.4, -0.9, 0.3])
        robots.place(0, (1, 2, 3), rotation.as_quat())
        robots.push(0, (0.5, 0, 0))
        np.testing.assert_allclose(robots.position("arm")[0], np.add(rotation.apply([0, 0, 1]), (1, 2, 3)), atol=1e-6)
        np.testing.assert_allclose(robots.gravity()[0], rotation.inv().apply([0, 0, -1]), atol=1e-6)
        np.testing.assert_allclose(robots.local_velocity()[0], [*rotation.inv().apply([0.5, 0, 0]), 0, 0, 0], atol=1e-6)
    with worlds(tmp_path / "robot.urdf", engine, step_seconds=1e-4, substeps=1, strength=10) as robots:
        play(robots, 1, 600)  # the base now spins about a point that is not its origin
        for name in (None, "arm"):
            position = robots.position(name)[0]
            rotation = Rotation.from_quat(robots.orientation(name)[0])
            play(robots, 0, 10)
            spin = (Rotation.from_quat(robots.orientation(name)[0]) * rotation.inv()).as_rotvec()
            moved = np.hstack([robots.position(name)[0] - position, spin]) / 1e-3
            np.testing.assert_allclose(robots.velocity(name)[0], moved, atol=0.02)
            assert abs(moved[5]) > 0.2


@pytest.mark.parametrize("name, substeps, mass, actions", [("ant", 5, 0.91088, 8), ("hopper", 4, 15.82001, 3)])
def test_gymnasiums_files_give_mujocos_own_trajectories(name, substeps, mass, actions):
    path = GYMNASIUM / f"{name}.xml"
    random = np.random.default_rng(0)
    model = mujoco.MjModel.from_xml_path(str(path))
    data = mujoco.MjData(model)
    with worlds(path, count=2, substeps=substeps) as robots:
        assert robots.engine == "mujoco" and robots.action_space.shape == (actions,)
        play(robots, 1, 5)
        robots.reset(1)
        for data.ctrl in random.uniform(-1, 1, (60, actions)):
            mujoco.mj_step(model, data, substeps)
            robots.step([-data.ctrl, data.ctrl])
            mujoco.mj_kinematics(model, data)
            np.testing.assert_allclose(robots.position()[1], data.body("torso").xpos, atol=1e-9)
            np.testing.assert_allclose(
                robots.angles[1], data.qpos[model.jnt_qposadr[model.actuator_trnid[:, 0]]], atol=1e-9
            )
    with pytest.warns(UserWarning, match="In a trial"):  # a coarse simulation is quick, and enough for weighing
        in_pybullet = worlds(path, "pybullet", substeps=1, solver_iterations=1, step_seconds=0.02)
    with in_pybullet as robots:
        assert measured(robots, [])[0] == pytest.approx(mass) and robots.action_space.shape == (actions,)


def test_pybullet_matches_mujoco_on_the_hopper():
    paths = []
    for engine in ENGINES:
        with worlds(GYMNASIUM / "hopper.xml", engine) as robots:
            paths.append(np.hstack([play(robots, [-0.1, -0.1, 0.05], 20)[:, :3].ravel(), robots.position()[0]]))
    np.testing.assert_allclose(*paths, atol=0.03)
    assert np.abs(paths[0][:-3]).max() > 0.5


@in_both
def test_mjcf_has_its_degrees_defaults_frames_and_actuators(engine, tmp_path):
    bodies = """<body name="post" pos="0 0 1" euler="0 0 90">
      <joint name="loose" class="heavy" axis="1 0 0" damping="1e4"/>
      <geom size="0.1" class="heavy"/><body name="arm" pos="1 0 0"><joint name="turn" range="-45 45" armature="2"/>
      <geom size="0.1" class="heavy"/></body></body>"""
    more = """<default><default class="heavy"><geom density="5000"/></default></default>
      <actuator><motor joint="turn" gear="10" ctrlrange="-0.4 0.4"/></actuator>"""
    mass = 5000 * 4 / 3 * np.pi * 0.1**3
    with worlds(mjcf(tmp_path, bodies, more), engine, step_seconds=0.02) as robots:
        np.testing.assert_allclose(robots.limits, [[-np.pi / 4, np.pi / 4]])
        np.testing.assert_allclose(robots.position("arm"), [[0, 1, 1]], atol=1e-6)
        assert measured(robots, [])[0] == pytest.approx(2 * mass) and robots.substeps == 10
        assert play(robots, 1, 10)[-1, 1] == pytest.approx(4 * 0.2 / (2 + 0.4 * mass * 0.1**2), rel=1e-3)


@in_both
def test_an_mjcf_servo_spans_its_control_range_from_a_keyframe(engine, tmp_path):
    bodies = '<body><joint name="turn"/><geom size="0.1"/></body>'
    more = """<actuator><position joint="turn" kp="20" kv="1" ctrlrange="0 2"/></actuator>
      <keyframe><key name="home" qpos="0.3"/></keyframe>"""
    with worlds(mjcf(tmp_path, bodies, more), engine, rest_pose="home", randomise={"delay": 2}) as robots:
        angles = play(robots, 0.5, 60)[:, 0]
        np.testing.assert_allclose(angles[[0, 1, -1]], [0.3, 0.3, 1.5], atol=1e-3)


def test_an_mjcf_file_with_any_suffix_finds_its_includes_and_meshes(tmp_path):
    write_cube(tmp_path / "meshes/cube.stl")
    (tmp_path / "part.xml").write_text('<mujoco><asset><mesh file="meshes/cube.stl"/></asset></mujoco>')
    path = mjcf(tmp_path, '<body><joint/><geom type="mesh" mesh="cube"/></body>', '<include file="part.xml"/>')
    with worlds(path.rename(tmp_path / "robot.MJCF"), strength=1) as robots:
        assert measured(robots, [])[0] == pytest.approx(8)


def test_a_feature_that_pybullet_lacks_is_named_in_the_error():
    with pytest.raises(UserError, match="spring of 'abdomen_z'"):
        worlds(GYMNASIUM / "humanoid.xml", "pybullet")


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"lower": 0, "upper": 0}, "'spin'.*equal limits"),
        ({"lower": 1, "upper": 0.5}, "'spin' has a lower limit"),
        ({"effort": 0}, "'spin'.*set strength"),
        ({"axis": "0 0 0"}, "'spin'.*axis of length 0"),
        ({"upper": "1,57"}, "'spin'.*upper=\"1,57\""),
        ({"upper": "${pi}"}, "'spin'.*xacro"),
        ({"origin": 'xyz="0 nan 0"'}, "'spin'.*3 numbers"),
        ({"kind": "planar"}, "'spin'.*'planar'"),
        ({"more": '<mimic joint="nothing"/>'}, "'spin'.*mimics 'nothing'"),
        ({"more": '<dynamics damping="-1"/>'}, "'spin'.*negative"),
        ({"inertia": -1}, "'spin'.*negative moment"),
        ({"more": "<oops>"}, "not valid XML.*line 5"),
    ],
)
def test_an_invalid_value_raises_an_error_that_names_its_joint(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        worlds(wheel(tmp_path, **changes))


@pytest.mark.parametrize("changes", [{"velocity": 0}, {"lower": -90, "upper": 90}, {"lower": None, "upper": None}])
def test_a_doubtful_value_gets_a_warning_that_names_its_joint(changes, tmp_path):
    with pytest.warns(UserWarning, match="'spin'"), worlds(wheel(tmp_path, **changes)) as robots:
        assert play(robots, 0.1, 30)[-1, 1] == pytest.approx(1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_other_encodings_gazebo_tags_and_optenv_are_read(encoding, tmp_path):
    path = wheel(tmp_path, origin='xyz="$(optenv NO_SUCH_VARIABLE 1, 2, 3)"', more="<sensor:camera/><!-- 90° -->")
    path.write_text("\n" + path.read_text("utf-8"), encoding, newline="\r\n")
    assert read_robot(path).joints["spin"].origin[:3, 3].tolist() == [1, 2, 3]


def write_cube(path):
    """Write the mesh of a cube with sides of 0.2 m, in the format of the path's suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix != ".dae":
        return trimesh.creation.box([0.2] * 3).export(path, "stl_ascii" if path.suffix == ".STL" else None)
    text = trimesh.creation.box([200] * 3).export(file_type="dae").decode()
    return path.write_text(text.replace("<up_axis>", '<unit name="millimeter" meter="0.001"/><up_axis>'))


@pytest.mark.parametrize(
    "name, place, variable",
    [
        ("package://arm/meshes/cube.STL", "src/arm-main/meshes/cube.STL", None),
        ("package://parts/cube.dae", "src/deep/other/cube.dae", None),
        ("package://parts/cube.obj", "far/away/other/cube.obj", "ROS_PACKAGE_PATH"),
        ("package://parts/cube.ply", "far/share/parts/cube.ply", "AMENT_PREFIX_PATH"),
        ("..\\meshes\\Cube.STL", "src/arm-main/meshes/cube.stl", None),
    ],
)
def test_meshes_are_found_as_in_ros_and_have_their_size(name, place, variable, tmp_path, monkeypatch):
    parts = link("base", shape=f'<mesh filename="{name}" scale="1 1 2"/>'), link("arm"), joint("j", "base", "arm")
    path = urdf(tmp_path / "src/arm-main/urdf", *parts)
    (tmp_path / "src/arm-main/package.xml").write_text("<package><name>arm</name></package>")
    with pytest.raises(UserError, match=r"of link 'base' in robot\.urdf is missing"):
        worlds(path)
    write_cube(tmp_path / place)
    if "parts" in name:
        (tmp_path / place).with_name("package.xml").write_text("<package><name> parts </name></package>")
    if variable:
        monkeypatch.setenv(variable, str(tmp_path / "far"))
    for engine in ENGINES:
        with worlds(path, engine, floor=True) as robots:
            assert robots.position()[0, 2] == pytest.approx(0.2, abs=0.002)


def test_inspect_tells_what_will_be_simulated(curvrl, tmp_path):
    text = curvrl(f"inspect {wheel(tmp_path, velocity=0, lower=0, upper=0).name} --picture wheel.png")
    assert "a mass of 1 kg" in text and "| spin | hinge | 0 | 0 | 10 | none |" in text
    assert "problem: Joint 'spin' has velocity=\"0\"" in text and "problem: Joint 'spin' has equal limits" in text
    assert imageio.imread("wheel.png").std() > 10
    report = json.loads(curvrl(f"inspect {GYMNASIUM / 'hopper.xml'} --json"))
    assert (round(report["mass"], 2), report["actions"], report["problems"]) == (15.82, 3, [])
    assert report["joints"][0]["torque"] == 200
    assert "neither URDF" in curvrl("inspect duck.obj", status=2)
