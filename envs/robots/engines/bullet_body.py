"""Loading a robot into a PyBullet client, with the parts of its file that PyBullet would leave out."""

import functools
import itertools
from pathlib import Path
from typing import Any

from curvrl.envs.robots.bullet import Client, pybullet, quiet
from curvrl.envs.robots.files.description import UNLIMITED, Description, Joint, Link
from curvrl.envs.robots.files.frames import to_rpy
from curvrl.envs.robots.files.inertia import is_lopsided, principal
from curvrl.envs.robots.files.paths import DATA
from curvrl.errors import UserError, require

BASE = -1
_MAX_LINKS = 128
_ROBOT_GROUP = 1 << 20  # the collision group of a robot without self-collision
_RIGID = 1e9  # stands for an unlimited force or speed
_MIMIC_ERP = 0.5
_ROTOR_GEAR = 1e5  # a rotor turns this much slower than its joint, so the quadratic part of its drag is negligible
_UPRIGHT = (0, 0, 0, 1)


def load_floor(client: int, height: float) -> int:
    floor = pybullet.loadURDF(str(DATA / "plane_implicit.urdf"), (0, 0, height), physicsClientId=client)
    pybullet.changeDynamics(floor, BASE, lateralFriction=1, physicsClientId=client)  # frictions are multiplied
    return floor


def names(client: int, body: int) -> tuple[dict[str | None, int], dict[str, int]]:
    """Return two dicts from name to PyBullet index: one for the links, and one for the movable joints."""
    infos = [pybullet.getJointInfo(body, link, client) for link in range(pybullet.getNumJoints(body, client))]
    links = {pybullet.getBodyInfo(body, client)[0].decode(): BASE} | {info[12].decode(): info[0] for info in infos}
    return links, {info[1].decode(): info[0] for info in infos if info[2] != pybullet.JOINT_FIXED}


def load_robot(client: int, robot: Description, file: str, flags: int, floor: int | None) -> int:
    """Load `file`, the URDF written from `robot`, add mimics and collision filters, and return its id."""
    unsupported = ", ".join(robot.only_in_mujoco)
    require(
        not unsupported, f"PyBullet cannot simulate {robot.path.name}, which has {unsupported}. Use the engine mujoco."
    )
    require(len(robot.links) <= _MAX_LINKS, f"PyBullet takes {_MAX_LINKS} links. Use the engine mujoco.")
    self_pairs = robot.self_colliding
    flags |= pybullet.URDF_USE_INERTIA_FROM_FILE
    if self_pairs:
        flags |= pybullet.URDF_USE_SELF_COLLISION
    position = robot.origin[:3, 3].tolist()
    orientation = pybullet.getQuaternionFromEuler(to_rpy(robot.origin))
    try:
        with quiet():
            body = pybullet.loadURDF(file, position, orientation, 0, not robot.is_free, flags, physicsClientId=client)
    except pybullet.error as error:
        raise UserError(f"PyBullet cannot read a mesh of {robot.path}.") from error
    # By default, PyBullet applies air drag and caps joint speeds at 100.
    change_dynamics = functools.partial(pybullet.changeDynamics, body, physicsClientId=client)
    change_dynamics(BASE, linearDamping=0, angularDamping=0, maxJointVelocity=_RIGID)
    links, joints = names(client, body)
    for name, index in links.items():
        moments = principal(robot.links[name or ""])[0]
        if is_lopsided(moments) and (index != BASE or robot.is_free):
            change_dynamics(index, localInertiaDiagonal=moments.tolist())
    _disable_motors(client, body, list(joints.values()))
    for name, index in joints.items():
        joint = robot.joints[name]
        change_dynamics(index, jointLimitForce=_RIGID)
        if joint.leader is not None:
            ratio = {"gearRatio": -joint.multiplier or 1e-12, "relativePositionTarget": joint.offset}
            _gear(client, (body, index), (body, joints[joint.leader]), **ratio, erp=_MIMIC_ERP, maxForce=_RIGID)
    if not flags & pybullet.URDF_USE_SELF_COLLISION:  # PyBullet would still track which links are near each other
        for index in list(links.values())[0 if robot.is_free else 1 :]:
            pybullet.setCollisionFilterGroupMask(body, index, _ROBOT_GROUP, ~_ROBOT_GROUP, client)
    if robot.colliding is not None:
        solid = [name for name in links if robot.links[name or ""].collisions]
        for first, second in itertools.combinations(solid if self_pairs else (), 2):
            pybullet.setCollisionFilterPair(
                body, body, links[first], links[second], {first, second} in self_pairs, client
            )
        for name in solid if floor is not None else ():
            if {name, None} not in robot.colliding:
                pybullet.setCollisionFilterPair(body, floor, links[name], BASE, False, client)
    return body


def add_rotor(client: int, body: int, joint: int, inertia: float, timestep: float) -> int:
    """Emulate a joint's armature, which PyBullet lacks, by gearing the joint to an invisible rotor. Return its id.

    PyBullet holds a joint's damping torque for a whole `stepSimulation`, but computes a body's drag in each physics
    step. So the damping becomes the rotor's drag, if the rotor is heavy enough for that to be stable.
    """
    rotor = pybullet.createMultiBody(
        linkMasses=[1],
        linkCollisionShapeIndices=[-1],
        linkVisualShapeIndices=[-1],
        linkPositions=[(0, 0, 0)],
        linkOrientations=[_UPRIGHT],
        linkInertialFramePositions=[(0, 0, 0)],
        linkInertialFrameOrientations=[_UPRIGHT],
        linkParentIndices=[0],
        linkJointTypes=[pybullet.JOINT_REVOLUTE],
        linkJointAxis=[(0, 0, 1)],
        physicsClientId=client,
    )
    damping = pybullet.getJointInfo(body, joint, client)[6]
    drag = damping / inertia if damping * timestep <= 2 * inertia else 0
    if drag:
        pybullet.changeDynamics(body, joint, jointDamping=0, physicsClientId=client)
    change_dynamics = functools.partial(pybullet.changeDynamics, rotor, physicsClientId=client)
    change_dynamics(BASE, linearDamping=0, angularDamping=drag)
    change_dynamics(0, localInertiaDiagonal=[inertia * _ROTOR_GEAR**2] * 3)
    _disable_motors(client, rotor, [0])
    _gear(client, (body, joint), (rotor, 0), gearRatio=-_ROTOR_GEAR, maxForce=_RIGID)
    return rotor


def add_friction(client: int, body: int, joint: int, friction: float, rotor: int | None) -> None:
    """Add dry friction to a joint, or to its `rotor`: a gear of ratio near 0 holds it still, up to that force."""
    if rotor is None:
        _gear(client, (body, joint), (body, joint), gearRatio=1e-12, maxForce=friction)
    else:
        _gear(client, (rotor, 0), (rotor, 0), gearRatio=1e-12, maxForce=friction * _ROTOR_GEAR)


def drive_rotor(client: int, rotor: int, torque: float, joint_speed: float | None) -> None:
    """Set a motor that acts on a joint through its rotor. With a target `joint_speed`, `torque` is its limit."""
    force = torque * _ROTOR_GEAR
    if joint_speed is None:
        pybullet.setJointMotorControl2(rotor, 0, pybullet.TORQUE_CONTROL, force=force, physicsClientId=client)
        return
    pybullet.setJointMotorControl2(
        rotor,
        0,
        pybullet.VELOCITY_CONTROL,
        targetVelocity=joint_speed / _ROTOR_GEAR,
        force=force,
        physicsClientId=client,
    )


def set_rotor_speed(client: int, rotor: int, joint_speed: float) -> None:
    pybullet.resetJointState(rotor, 0, 0, joint_speed / _ROTOR_GEAR, client)


def load_mjcf(client: int, path: Path, flags: int) -> int:
    """Load an MJCF file with PyBullet's own reader, and return the robot's id.

    That reader does not reproduce the file's robot, but the four benchmark robots are defined by it.
    """
    try:
        with quiet():
            bodies = pybullet.loadMJCF(str(path), flags=flags, physicsClientId=client)
    except pybullet.error as error:
        raise UserError(f"PyBullet cannot read {path} as MJCF, or a mesh of it.") from error
    require(bodies, f"{path} holds no body.")
    body = max(bodies, key=lambda body_id: pybullet.getNumJoints(body_id, client))  # the others are scenery
    joints = list(names(client, body)[1].values())
    _disable_motors(client, body, joints)
    for joint in joints:  # each is on a link with no shape, which need not be tested for contacts
        pybullet.setCollisionFilterGroupMask(body, joint, 0, 0, client)
    return body


def describe_mjcf(path: Path) -> Description:
    """Describe an MJCF file as PyBullet's own reader sees it, with only what `Motors` needs."""
    client = Client()
    try:
        body = load_mjcf(client.id, path, 0)
        links, joints = names(client.id, body)
        is_free = pybullet.getDynamicsInfo(body, BASE, client.id)[0] > 0
        robot = Description(
            path, {link or "": Link(link or "") for link in links}, {}, next(iter(links)) or "", is_free
        )
        for name, index in joints.items():
            info = pybullet.getJointInfo(body, index, client.id)
            kind: Any = "slide" if info[2] == pybullet.JOINT_PRISMATIC else "hinge"
            robot.joints[name] = Joint(name, kind, "", "", limits=info[8:10] if info[8] <= info[9] else UNLIMITED)
        return robot
    finally:
        client.close()


def _disable_motors(client: int, body: int, joints: list[int]) -> None:
    """Switch off the default motors, with which PyBullet holds every joint still."""
    for joint in joints:
        pybullet.setJointMotorControl2(body, joint, pybullet.VELOCITY_CONTROL, force=0, physicsClientId=client)


def _gear(client: int, first: tuple[int, int], second: tuple[int, int], **settings: float) -> None:
    """Couple two joints, each given as (body, joint), with a gear constraint."""
    zero = (0, 0, 0)
    gear = pybullet.createConstraint(
        *first, *second, pybullet.JOINT_GEAR, (1, 0, 0), zero, zero, physicsClientId=client
    )
    pybullet.changeConstraint(gear, **settings, physicsClientId=client)
