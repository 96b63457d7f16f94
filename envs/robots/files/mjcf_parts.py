"""The shapes, contacts and actuators of a compiled MuJoCo model."""

import itertools
import math
from typing import Any

import numpy as np

from curvrl.envs.robots.files.description import UNLIMITED, Actuator, Description, Shape
from curvrl.envs.robots.files.frames import frame, from_quaternions
from curvrl.errors import import_extra

mujoco: Any = import_extra("mujoco", "mujoco")
_GEOMS = mujoco.mjtGeom
_SHOWN_GROUPS = 3  # as in MuJoCo's viewer


def name_of(model: Any, kind: str, index: int) -> str:
    """Return the name of a model's element, or one such as "body 3" if it has none."""
    return getattr(model, kind)(int(index)).name or f"{kind} {index}"


def placed(position: np.ndarray, quaternion: np.ndarray) -> np.ndarray:
    """Convert MuJoCo's position and quaternion (w, x, y, z) to a 4 by 4 transform."""
    return frame(position, from_quaternions(quaternion[None, [1, 2, 3, 0]])[0])


def solid_geoms(model: Any) -> np.ndarray:
    """Return a mask of the geoms that can collide."""
    solid = (model.geom_contype | model.geom_conaffinity) > 0
    solid[model.pair_geom1] = solid[model.pair_geom2] = True
    return solid


def find_floor(model: Any) -> tuple[int, float] | tuple[None, None]:
    """Return the geom id and the height of the first horizontal plane, or two Nones."""
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    planes = np.flatnonzero((model.geom_type == _GEOMS.mjGEOM_PLANE) & (data.geom_xmat[:, 8] > 0.9999))
    return (int(planes[0]), float(data.geom_xpos[planes[0], 2])) if planes.size else (None, None)


def shapes(model: Any, body: int) -> tuple[list[Shape], list[Shape]]:
    """Return a body's collision shapes and its visual shapes."""
    solid = solid_geoms(model)
    collisions = []
    visuals = []
    for geom in np.flatnonzero(model.geom_bodyid == body):
        if shape := _shape(model, int(geom)):
            if solid[geom]:
                collisions.append(shape)
            if model.geom_group[geom] < _SHOWN_GROUPS and shape.colour and shape.colour[3]:
                visuals.append(shape)
    return collisions, visuals


def _shape(model: Any, geom: int) -> Shape | None:
    kind = int(model.geom_type[geom])
    size = model.geom_size[geom].tolist()
    shape = Shape("sphere", (size[0],), placed(model.geom_pos[geom], model.geom_quat[geom]))
    if kind in (_GEOMS.mjGEOM_CAPSULE, _GEOMS.mjGEOM_CYLINDER):
        shape.kind = "capsule" if kind == _GEOMS.mjGEOM_CAPSULE else "cylinder"
        shape.size = (size[0], 2 * size[1])
    elif kind == _GEOMS.mjGEOM_BOX:
        shape.kind = "box"
        shape.size = tuple(2 * half_side for half_side in size)
    elif kind == _GEOMS.mjGEOM_MESH:
        mesh = model.geom_dataid[geom]
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        faces = model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
        shape.kind = "mesh"
        shape.size = (1, 1, 1)
        shape.mesh = (vertices, faces)
    elif kind == _GEOMS.mjGEOM_ELLIPSOID:
        import trimesh

        ball = trimesh.creation.icosphere(2)
        shape.kind = "mesh"
        shape.size = tuple(size)
        shape.mesh = (np.asarray(ball.vertices), np.asarray(ball.faces))
    elif kind != _GEOMS.mjGEOM_SPHERE:
        return None
    material = model.geom_matid[geom]
    rgba = model.geom_rgba[geom].tolist()
    if material >= 0 and rgba == [0.5, 0.5, 0.5, 1]:  # MuJoCo's default colour gives way to the material's
        rgba = model.mat_rgba[material].tolist()
    shape.colour = tuple(rgba)
    return shape


def colliding_bodies(
    model: Any, bodies: list[int], floor: int | None, robot: Description
) -> set[frozenset[str | None]]:
    """Return the pairs of links that MuJoCo lets collide, with None for the floor.

    Also sets each link's friction in `robot` to the one that it has on the floor.
    """
    if model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CONTACT:
        return set()
    names = {body: name_of(model, "body", body) for body in bodies}
    contype = model.body_contype
    conaffinity = model.body_conaffinity
    weld = model.body_weldid
    parent_weld = weld[model.body_parentid[weld]]
    pairs: set[frozenset[str | None]] = set()
    for first, second in itertools.combinations(bodies, 2):
        are_adjacent = weld[first] == weld[second] or (weld[first] and weld[first] == parent_weld[second])
        is_excluded = (first << 16) + second in model.exclude_signature
        masks_match = contype[first] & conaffinity[second] or contype[second] & conaffinity[first]
        if masks_match and not (are_adjacent or is_excluded):
            pairs.add(frozenset([names[first], names[second]]))
    floor_contype = 1 if floor is None else model.geom_contype[floor]
    floor_conaffinity = 1 if floor is None else model.geom_conaffinity[floor]
    floor_friction = 0 if floor is None else model.geom_friction[floor, 0]
    floor_priority = 0 if floor is None else model.geom_priority[floor]
    for geom in np.flatnonzero(np.isin(model.geom_bodyid, bodies)):
        if floor_contype & model.geom_conaffinity[geom] or floor_conaffinity & model.geom_contype[geom]:
            link = robot.links[names[model.geom_bodyid[geom]]]
            geom_friction = model.geom_friction[geom, 0]
            priority_gap = model.geom_priority[geom] - floor_priority
            if priority_gap > 0:
                contact_friction = geom_friction
            elif priority_gap < 0:
                contact_friction = floor_friction
            else:
                contact_friction = max(geom_friction, floor_friction)
            link.contact["lateral_friction"] = max(float(contact_friction), link.contact.get("lateral_friction", 0))
            pairs.add(frozenset([link.name, None]))
    for pair, geoms in enumerate(zip(model.pair_geom1, model.pair_geom2, strict=True)):
        pairs.add(frozenset(names.get(model.geom_bodyid[geom]) for geom in geoms))
        for body in model.geom_bodyid[list(geoms)] if floor in geoms else ():
            if body in names:
                robot.links[names[body]].contact["lateral_friction"] = float(model.pair_friction[pair, 0])
    return pairs


def read_actuators(model: Any, robot: Description) -> list[Actuator]:
    """Return an `Actuator` for each control, and narrow each joint's torque limits to what its actuator can give."""
    actuators: list[Actuator] = []
    for index in range(model.nactuator):
        name = name_of(model, "actuator", index)
        joints = _moved_joints(model, index, robot)
        law = _law(model, index) if len(joints) == 1 else None
        controls = range(model.actuator_ctrladr[index], model.actuator_ctrladr[index] + model.actuator_ctrlnum[index])
        for position, control in enumerate(controls):
            span = tuple(model.actuator_ctrlrange[control].tolist())
            actuators.append(Actuator(name if len(controls) == 1 else f"{name}[{position}]", span, joints, law))
            if not span[0] < span[1]:
                actuators[-1].span = UNLIMITED
        if law is None:
            continue
        joint = robot.joints[joints[0]]
        gain, bias, stiffness, damping = law
        low, high = joint.torques
        bounds = []
        if model.actuator_forcelimited[index]:
            bounds.append(model.actuator_forcerange[index] * model.actuator_gear[index, 0])
        if not (stiffness or damping):
            bounds.append(np.multiply(actuators[-1].span, gain) + bias)
        for bound in bounds:
            low = max(low, float(bound.min()))
            high = min(high, float(bound.max()))
        if (model.actuator_trnid[:, 0] == model.actuator_trnid[index, 0]).sum() == 1:
            joint.torques = (low, high)
        # Without a ctrlrange, a position servo spans its joint's limits, and a motor its torque limits.
        if actuators[-1].span == UNLIMITED and (stiffness or not damping):
            ends = np.multiply(joint.limits, stiffness) if stiffness else np.array([low, high])
            actuators[-1].span = tuple(sorted(((ends - bias) / gain).tolist()))
    return actuators


def _moved_joints(model: Any, index: int, robot: Description) -> list[str]:
    """Return the names of the robot's joints that an actuator moves, directly or through a tendon."""
    kind = int(model.actuator_trntype[index])
    target = model.actuator_trnid[index, 0]
    joints = []
    if kind in (mujoco.mjtTrn.mjTRN_JOINT, mujoco.mjtTrn.mjTRN_JOINTINPARENT):
        joints = [target]
    elif kind == mujoco.mjtTrn.mjTRN_TENDON:
        wraps = range(model.tendon_adr[target], model.tendon_adr[target] + model.tendon_num[target])
        joints = [model.wrap_objid[wrap] for wrap in wraps if model.wrap_type[wrap] == mujoco.mjtWrap.mjWRAP_JOINT]
    return [name for joint in joints if (name := name_of(model, "joint", joint)) in robot.joints]


def _law(model: Any, index: int) -> tuple[float, float, float, float] | None:
    """Return an actuator's `Actuator.law`, or None if its torque is not such an affine function."""
    is_affine = (
        model.actuator_trntype[index] == mujoco.mjtTrn.mjTRN_JOINT
        and model.actuator_dyntype[index] == mujoco.mjtDyn.mjDYN_NONE
        and model.actuator_gaintype[index] == mujoco.mjtGain.mjGAIN_FIXED
        and int(model.actuator_biastype[index]) in (mujoco.mjtBias.mjBIAS_NONE, mujoco.mjtBias.mjBIAS_AFFINE)
        and model.actuator_plugin[index] < 0
        and not (model.actuator_delay[index] or model.actuator_armature[index] or model.actuator_damping[index])
    )
    gear = float(model.actuator_gear[index, 0])
    gain = float(model.actuator_gainprm[index, 0])
    if not (is_affine and gear and gain):
        return None
    has_bias = model.actuator_biastype[index] == mujoco.mjtBias.mjBIAS_AFFINE
    constant, by_length, by_speed = model.actuator_biasprm[index, :3].tolist() if has_bias else (0.0, 0.0, 0.0)
    return gear * gain, gear * constant, 0 - gear**2 * by_length, 0 - gear**2 * by_speed


def lacking_in_pybullet(model: Any, bodies: list[int], floor: int | None, mimics: list[int]) -> list[str]:
    """Return a phrase for each of the model's features that PyBullet cannot simulate."""
    is_robot_body = np.isin(np.arange(model.nbody), bodies)
    solid = solid_geoms(model)
    scenery = solid & ~is_robot_body[model.geom_bodyid] & (np.arange(model.ngeom) != floor)
    exerts_force = (model.tendon_stiffness != 0) | (model.tendon_damping != 0) | (model.tendon_frictionloss != 0)
    is_nonlinear = model.jnt_stiffnesspoly.any(axis=1) | model.dof_dampingpoly[model.jnt_dofadr].any(axis=1)
    is_free = model.jnt_type == mujoco.mjtJoint.mjJNT_FREE
    has_resistance = (model.dof_armature + model.dof_damping + model.dof_frictionloss)[model.jnt_dofadr] > 0
    features = [
        ("the ball joint", "joint", model.jnt_type == mujoco.mjtJoint.mjJNT_BALL),
        ("the spring of", "joint", (model.jnt_stiffness != 0) | is_nonlinear),
        ("the damping or armature of the free", "joint", is_free & has_resistance),
        ("the tendon", "tendon", exerts_force | model.tendon_limited),
        ("the constraint", "equality", model.eq_active0 & ~np.isin(np.arange(model.neq), mimics)),
        ("the gravity compensation of", "body", model.body_gravcomp != 0),
        ("the second tree, with", "joint", ~is_robot_body[model.jnt_bodyid]),
        ("the scenery", "geom", scenery),
        ("the shape", "geom", solid & np.isin(model.geom_type, (int(_GEOMS.mjGEOM_HFIELD), int(_GEOMS.mjGEOM_SDF)))),
    ]
    unsupported = [f"{text} {name_of(model, kind, mask.argmax())!r}" for text, kind, mask in features if mask.any()]
    if math.hypot(model.opt.density, model.opt.viscosity):
        unsupported.append("a fluid")
    if model.nflex:
        unsupported.append("a flex")
    return unsupported
