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
    return getattr(model, kind)(int(index)).name or f"{kind} {index}"


def placed(position: np.ndarray, quaternion: np.ndarray) -> np.ndarray:
    return frame(position, from_quaternions(quaternion[None, [1, 2, 3, 0]])[0])


def solid_geoms(model: Any) -> np.ndarray:
    solid = (model.geom_contype | model.geom_conaffinity) > 0
    solid[model.pair_geom1] = solid[model.pair_geom2] = True
    return solid


def find_floor(model: Any) -> tuple[int, float] | tuple[None, None]:
    """The first level plane, and its height."""
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    planes = np.flatnonzero((model.geom_type == _GEOMS.mjGEOM_PLANE) & (data.geom_xmat[:, 8] > 0.9999))
    return (int(planes[0]), float(data.geom_xpos[planes[0], 2])) if planes.size else (None, None)


def shapes(model: Any, body: int) -> tuple[list[Shape], list[Shape]]:
    """Those that collide, and those that are shown."""
    solid = solid_geoms(model)
    collisions = []
    visuals = []
    for geom in np.flatnonzero(model.geom_bodyid == body):
        if shape := _shape(model, int(geom)):
            collisions += [shape] if solid[geom] else []
            visuals += [shape] if model.geom_group[geom] < _SHOWN_GROUPS and shape.colour and shape.colour[3] else []
    return collisions, visuals


def _shape(model: Any, geom: int) -> Shape | None:
    kind = int(model.geom_type[geom])
    size = model.geom_size[geom].tolist()
    shape = Shape("sphere", (size[0],), placed(model.geom_pos[geom], model.geom_quat[geom]))
    if kind in (_GEOMS.mjGEOM_CAPSULE, _GEOMS.mjGEOM_CYLINDER):
        shape.kind = "capsule" if kind == _GEOMS.mjGEOM_CAPSULE else "cylinder"
        shape.size = (size[0], 2 * size[1])
    elif kind == _GEOMS.mjGEOM_BOX:
        shape.kind, shape.size = "box", tuple(2 * own for own in size)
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
        shape.kind, shape.size, shape.mesh = "mesh", tuple(size), (np.asarray(ball.vertices), np.asarray(ball.faces))
    elif kind != _GEOMS.mjGEOM_SPHERE:
        return None
    material = model.geom_matid[geom]
    own = model.geom_rgba[geom].tolist()
    shape.colour = tuple(model.mat_rgba[material].tolist() if material >= 0 and own == [0.5, 0.5, 0.5, 1] else own)
    return shape


def colliding_bodies(
    model: Any, bodies: list[int], floor: int | None, robot: Description
) -> set[frozenset[str | None]]:
    """The pairs that MuJoCo lets collide. Gives each link the friction that it has on the floor."""
    if model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CONTACT:
        return set()
    names = {body: name_of(model, "body", body) for body in bodies}
    kinds = model.body_contype
    liked = model.body_conaffinity
    weld = model.body_weldid
    above = weld[model.body_parentid[weld]]
    pairs: set[frozenset[str | None]] = set()
    for one, other in itertools.combinations(bodies, 2):
        are_near = weld[one] == weld[other] or (weld[one] and weld[one] == above[other])
        is_excluded = (one << 16) + other in model.exclude_signature
        if (kinds[one] & liked[other] or kinds[other] & liked[one]) and not (are_near or is_excluded):
            pairs.add(frozenset([names[one], names[other]]))
    kind, likes = (1, 1) if floor is None else (model.geom_contype[floor], model.geom_conaffinity[floor])
    friction, priority = (0, 0) if floor is None else (model.geom_friction[floor, 0], model.geom_priority[floor])
    for geom in np.flatnonzero(np.isin(model.geom_bodyid, bodies)):
        if kind & model.geom_conaffinity[geom] or likes & model.geom_contype[geom]:
            link = robot.links[names[model.geom_bodyid[geom]]]
            own = model.geom_friction[geom, 0]
            lead = model.geom_priority[geom] - priority
            mixed = own if lead > 0 else friction if lead < 0 else max(own, friction)
            link.contact["lateral_friction"] = max(float(mixed), link.contact.get("lateral_friction", 0))
            pairs.add(frozenset([link.name, None]))
    for pair, geoms in enumerate(zip(model.pair_geom1, model.pair_geom2, strict=True)):
        pairs.add(frozenset(names.get(model.geom_bodyid[geom]) for geom in geoms))
        for body in model.geom_bodyid[list(geoms)] if floor in geoms else ():
            if body in names:
                robot.links[names[body]].contact["lateral_friction"] = float(model.pair_friction[pair, 0])
    return pairs


def read_actuators(model: Any, robot: Description) -> list[Actuator]:
    """Also narrows each joint's torques to what its actuator can give."""
    found: list[Actuator] = []
    for index in range(model.nactuator):
        name = name_of(model, "actuator", index)
        joints = _moved(model, index, robot)
        law = _law(model, index) if len(joints) == 1 else None
        controls = range(model.actuator_ctrladr[index], model.actuator_ctrladr[index] + model.actuator_ctrlnum[index])
        for place, control in enumerate(controls):
            span = tuple(model.actuator_ctrlrange[control].tolist())
            found.append(Actuator(name if len(controls) == 1 else f"{name}[{place}]", span, joints, law))
            if not span[0] < span[1]:
                found[-1].span = UNLIMITED
        if law is None:
            continue
        joint = robot.joints[joints[0]]
        (gain, bias, stiffness, damping) = law
        low, high = joint.torques
        bounds = [model.actuator_forcerange[index] * model.actuator_gear[index, 0]] * int(
            model.actuator_forcelimited[index]
        )
        bounds += [np.multiply(found[-1].span, gain) + bias] if not (stiffness or damping) else []
        for bound in bounds:
            low = max(low, float(bound.min()))
            high = min(high, float(bound.max()))
        if (model.actuator_trnid[:, 0] == model.actuator_trnid[index, 0]).sum() == 1:
            joint.torques = (low, high)
        if found[-1].span == UNLIMITED and (stiffness or not damping):  # a servo spans its joint, a motor its torque
            ends = np.multiply(joint.limits, stiffness) if stiffness else np.array([low, high])
            found[-1].span = tuple(sorted(((ends - bias) / gain).tolist()))
    return found


def _moved(model: Any, index: int, robot: Description) -> list[str]:
    kind = int(model.actuator_trntype[index])
    target = model.actuator_trnid[index, 0]
    joints = []
    if kind in (mujoco.mjtTrn.mjTRN_JOINT, mujoco.mjtTrn.mjTRN_JOINTINPARENT):
        joints = [target]
    elif kind == mujoco.mjtTrn.mjTRN_TENDON:
        wraps = range(model.tendon_adr[target], model.tendon_adr[target] + model.tendon_num[target])
        joints = [model.wrap_objid[own] for own in wraps if model.wrap_type[own] == mujoco.mjtWrap.mjWRAP_JOINT]
    return [name for own in joints if (name := name_of(model, "joint", own)) in robot.joints]


def _law(model: Any, index: int) -> tuple[float, float, float, float] | None:
    is_plain = (
        model.actuator_trntype[index] == mujoco.mjtTrn.mjTRN_JOINT
        and model.actuator_dyntype[index] == mujoco.mjtDyn.mjDYN_NONE
        and model.actuator_gaintype[index] == mujoco.mjtGain.mjGAIN_FIXED
        and int(model.actuator_biastype[index]) in (mujoco.mjtBias.mjBIAS_NONE, mujoco.mjtBias.mjBIAS_AFFINE)
        and model.actuator_plugin[index] < 0
        and not (model.actuator_delay[index] or model.actuator_armature[index] or model.actuator_damping[index])
    )
    gear = float(model.actuator_gear[index, 0])
    gain = float(model.actuator_gainprm[index, 0])
    if not (is_plain and gear and gain):
        return None
    has_bias = model.actuator_biastype[index] == mujoco.mjtBias.mjBIAS_AFFINE
    constant, by_length, by_speed = model.actuator_biasprm[index, :3].tolist() if has_bias else (0.0, 0.0, 0.0)
    return gear * gain, gear * constant, 0 - gear**2 * by_length, 0 - gear**2 * by_speed


def lacking_in_pybullet(model: Any, bodies: list[int], floor: int | None, mimics: list[int]) -> list[str]:
    is_ours = np.isin(np.arange(model.nbody), bodies)
    solid = solid_geoms(model)
    scenery = solid & ~is_ours[model.geom_bodyid] & (np.arange(model.ngeom) != floor)
    acts = (model.tendon_stiffness != 0) | (model.tendon_damping != 0) | (model.tendon_frictionloss != 0)
    is_curved = model.jnt_stiffnesspoly.any(axis=1) | model.dof_dampingpoly[model.jnt_dofadr].any(axis=1)
    is_free = model.jnt_type == mujoco.mjtJoint.mjJNT_FREE
    is_held = (model.dof_armature + model.dof_damping + model.dof_frictionloss)[model.jnt_dofadr] > 0
    kinds = [
        ("the ball joint", "joint", model.jnt_type == mujoco.mjtJoint.mjJNT_BALL),
        ("the spring of", "joint", (model.jnt_stiffness != 0) | is_curved),
        ("the damping or armature of the free", "joint", is_free & is_held),
        ("the tendon", "tendon", acts | model.tendon_limited),
        ("the constraint", "equality", model.eq_active0 & ~np.isin(np.arange(model.neq), mimics)),
        ("the gravity compensation of", "body", model.body_gravcomp != 0),
        ("the second tree, with", "joint", ~is_ours[model.jnt_bodyid]),
        ("the scenery", "geom", scenery),
        ("the shape", "geom", solid & np.isin(model.geom_type, (int(_GEOMS.mjGEOM_HFIELD), int(_GEOMS.mjGEOM_SDF)))),
    ]
    found = [f"{text} {name_of(model, kind, own.argmax())!r}" for text, kind, own in kinds if own.any()]
    found += ["a fluid"] if math.hypot(model.opt.density, model.opt.viscosity) else []
    return found + (["a flex"] if model.nflex else [])
