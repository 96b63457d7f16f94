"""Files as ROS users have them: xacro macros, newer URDF attributes, and other simulators' extensions."""

import sys

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from toy_robots import in_both, joint, link, play, urdf, wheel, worlds

from curvrl.envs.robots.files.reading import read_robot
from curvrl.errors import UserError

ROBOT = '<robot name="toy" xmlns:xacro="http://www.ros.org/wiki/xacro">{}</robot>'


def xacro_arm(folder):
    """Write two ROS packages: one with a macro and a YAML file, and one with the arm that uses them."""
    for package in ("arm", "parts"):
        (folder / "src" / package).mkdir(parents=True)
        (folder / "src" / package / "package.xml").write_text(f"<package><name>{package}</name></package>")
    (folder / "src/parts/limits.yaml").write_text("upper: !degrees 90")
    wheel_parts = link("${name}", "${2 * mass}", 0.5) + joint("spin", "world", "${name}", upper="${limits['upper']}")
    (folder / "src/parts/wheel.xacro").write_text(
        ROBOT.format(f"""<xacro:property name="limits" value="${{xacro.load_yaml('limits.yaml')}}"/>
          <xacro:macro name="wheel" params="name mass">{wheel_parts}</xacro:macro>""").replace(
            "'limits.yaml'", "'$(find parts)/limits.yaml'"
        )
    )
    path = folder / "src/arm/arm.urdf.xacro"
    path.write_text(
        ROBOT.format("""<xacro:include filename="$(find parts)/wheel.xacro"/><xacro:arg name="name" default="disc"/>
          <link name="world"/><xacro:wheel name="$(arg name)" mass="$(arg mass)"/>""")
    )
    return path


@in_both
def test_a_xacro_file_is_expanded_with_its_packages_and_arguments(engine, tmp_path):
    path = xacro_arm(tmp_path)
    assert read_robot(path, xacro_args={"mass": 1.5}).links["disc"].mass == 3
    with worlds(path, engine, xacro_args={"mass": 1.5, "name": "rim"}) as robots:
        np.testing.assert_allclose(robots.limits, [[-3, np.pi / 2]])
        play(robots, 0.1, 30)
        assert robots.velocity("rim")[0, 5] == pytest.approx(1, rel=1e-4)


def test_a_mistake_with_xacro_names_its_remedy(tmp_path, monkeypatch):
    path = xacro_arm(tmp_path)
    with pytest.raises(UserError, match=r"argument mass\. Give it a value in xacro_args"):
        read_robot(path)
    with pytest.raises(UserError, match="is no xacro file"):
        read_robot(wheel(tmp_path), xacro_args={"mass": 1})
    (tmp_path / "src/parts").rename(tmp_path / "elsewhere")
    with pytest.raises(UserError, match=r"'parts' is missing.*ROS_PACKAGE_PATH"):
        read_robot(path, xacro_args={"mass": 1})
    monkeypatch.setitem(sys.modules, "xacro", None)
    with pytest.raises(UserError, match=r"pip install '\.\[xacro\]'"):
        read_robot(path)


def test_a_urdf_file_is_expanded_only_if_its_macros_cannot_run_code(tmp_path):
    path = tmp_path / "robot.urdf"
    properties = '<xacro:arg name="prefix" default="a_"/><xacro:property name="prefix" value="$(arg prefix)"/>'
    path.write_text(ROBOT.format(properties + link("${prefix}base")))
    assert read_robot(path).base == "a_base"
    for code in (
        link("${prefix.upper()}"),
        link("&#36;{prefix.upper()}"),
        link("$(eval 1)"),
        link("base") + '<xacro:include filename="other.xacro"/>',
        link("base") + "<!-- xacro:eval-comments --><!-- ${1 + 1} -->",
    ):
        path.write_text(ROBOT.format(properties + code))
        with pytest.raises(UserError, match=r"ends in \.xacro"):
            read_robot(path)


@in_both
def test_an_origin_may_be_a_quaternion(engine, tmp_path):
    rotation = Rotation.from_rotvec([0.4, -0.9, 0.3])
    origin = f'xyz="0 0 1" quat_xyzw="{" ".join(map(str, rotation.as_quat()))}"'
    tip = link("tip"), joint("weld", "arm", "tip", "fixed", origin='xyz="1 0 0"')
    path = urdf(tmp_path, link("world", None), link("arm"), joint("j", "world", "arm", origin=origin), *tip)
    with worlds(path, engine) as robots:
        np.testing.assert_allclose(robots.position("tip")[0], np.add(rotation.apply([1, 0, 0]), (0, 0, 1)), atol=1e-6)


@pytest.mark.parametrize(
    "changes, extension, name",
    [
        ({"origin": 'rpy="0 0 1" quat_xyzw="0 0 0 1"'}, "", "both rpy and quat_xyzw"),
        ({"origin": 'quat="0 1 0 0"'}, "", 'quat="0 1 0 0"'),
        ({"acceleration": 5}, "", 'acceleration="5"'),
        ({"more": '<dynamics stiffness="30"/>'}, "", 'stiffness="30"'),
        ({"more": '<dynamics dampng="3"/>'}, "", 'dampng="3"'),
        ({}, '<gazebo reference="spin"><springStiffness>30</springStiffness></gazebo>', "springStiffness"),
        ({}, '<gazebo reference="wheel"><gravity>false</gravity></gazebo>', "<gravity>"),
        ({}, '<gazebo><turnGravityOff value="true"/></gazebo>', "turnGravityOff"),
    ],
)
def test_what_would_change_the_dynamics_but_is_not_read_is_refused_by_name(changes, extension, name, tmp_path):
    path = wheel(tmp_path, **changes)
    path.write_text(path.read_text().replace("</robot>", f"{extension}</robot>"))
    with pytest.raises(UserError, match=name):
        worlds(path)


def test_what_changes_nothing_is_accepted(tmp_path):
    more = '<dynamics stiffness="0" mu_viscous="16"/><joint_properties damping="0.0"/>'
    parts = link("world", None), link("wheel"), joint("spin", "world", "wheel", more=more, gear_velocity=10)
    camera = link("camera", 0.001), joint("mount", "wheel", "camera", "fixed")
    weightless = '<gazebo reference="camera"><turnGravityOff>true</turnGravityOff></gazebo>'
    robot = read_robot(urdf(tmp_path, *parts, *camera, weightless))
    assert robot.faults == robot.doubts == []
