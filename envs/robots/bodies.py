"""A robot's file, joints and motors: the calls into PyBullet, and nothing of tasks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pybullet_data

from curvrl.envs.robots.bullet import pybullet, quiet
from curvrl.errors import UserError, require, require_choice, unknown_name

_BASE = -1


def find_model(name: str | Path) -> Path:
    for path in (Path(name).expanduser(), Path(pybullet_data.getDataPath(), name)):
        if path.is_file():
            return path.resolve()
    raise UserError(f"There is no file {str(name)!r}, here or in pybullet_data.")


class Body:
    """Loads a robot into one client. Its methods serve every client that was filled in the same way."""

    def __init__(
        self,
        client: int,
        path: Path,
        joints: Sequence[str] | None,
        control: str,
        strength: Any,
        fixed: bool,
        flags: int,
    ) -> None:
        self.id = _load(client, path, fixed, flags)
        infos = [pybullet.getJointInfo(self.id, link, client) for link in range(pybullet.getNumJoints(self.id, client))]
        self._links = {None: _BASE, pybullet.getBodyInfo(self.id, client)[0].decode(): _BASE}
        self._links |= {info[12].decode(): info[0] for info in infos}
        movable = {
            info[1].decode(): info for info in infos if info[2] in (pybullet.JOINT_REVOLUTE, pybullet.JOINT_PRISMATIC)
        }
        for name in joints or ():
            require_choice(f"joint of {path.name}", name, movable)
        driven = [movable[name] for name in (movable if joints is None else joints)]
        require(driven, f"No joint of {path.name} is driven.")
        for info in movable.values():  # PyBullet starts every joint with a motor that holds it still
            pybullet.setJointMotorControl2(
                self.id,
                info[0],
                pybullet.POSITION_CONTROL,
                positionGain=0.1,
                velocityGain=0.1,
                force=0,
                physicsClientId=client,
            )
            if not _is_urdf(path):  # MJCF puts each joint on a link with no shape, which would be tested for contacts
                pybullet.setCollisionFilterGroupMask(self.id, info[0], 0, 0, client)
        self.joints, self._control = [info[0] for info in driven], control
        self.limits = np.array([info[8:10] if info[8] <= info[9] else (-np.inf, np.inf) for info in driven])
        self._torques = [info[10] for info in driven]
        if strength is None:
            strength = [info[11] for info in driven] if control == "velocity" else self._torques
        require(np.size(strength) in (1, len(driven)), f"strength must be one number, or {len(driven)}: one a joint.")
        self._scale = np.ones(len(driven)) * strength
        require((self._scale > 0).all(), f"{path.name} does not limit each joint's {control} action: set strength.")
        if control == "velocity":
            require(min(self._torques) > 0, f"{path.name} limits no motor's torque, so control must be another kind.")
        if control == "position":
            require(np.isfinite(self.limits).all(), f"Position control needs limits on the joints of {path.name}.")
            self._torques, self._scale = self._scale.tolist(), np.ptp(self.limits, axis=1) / 2

    def targets(self, actions: np.ndarray) -> list[list[float]]:
        targets = self._scale * np.minimum(np.maximum(actions, -1), 1)
        return (targets + self.limits.mean(axis=1) if self._control == "position" else targets).tolist()

    def drive(self, client: int, targets: list[float]) -> None:
        motors, body, joints = pybullet.setJointMotorControlArray, self.id, self.joints
        if self._control == "torque":
            motors(body, joints, pybullet.TORQUE_CONTROL, forces=targets, physicsClientId=client)
        elif self._control == "velocity":
            mode = pybullet.VELOCITY_CONTROL
            motors(body, joints, mode, targetVelocities=targets, forces=self._torques, physicsClientId=client)
        else:
            motors(body, joints, pybullet.POSITION_CONTROL, targets, forces=self._torques, physicsClientId=client)

    def place(self, client: int, angles: Any) -> None:
        require(len(angles) == len(self.joints), f"Expected {len(self.joints)} angles, got {len(angles)}.")
        for joint, angle in zip(self.joints, np.asarray(angles, float).tolist(), strict=True):
            pybullet.resetJointState(self.id, joint, angle, 0, client)

    def joint_states(self, client: int) -> list[float]:
        """Each driven joint's position and speed in turn."""
        states: list[float] = []
        for state in pybullet.getJointStates(self.id, self.joints, client):
            states += state[:2]
        return states

    def pose(self, client: int, link: int) -> tuple[float, ...]:
        if link == _BASE:
            position, orientation = pybullet.getBasePositionAndOrientation(self.id, client)
        else:
            _, _, _, _, position, orientation = pybullet.getLinkState(self.id, link, 0, 1, client)
        return position + orientation

    def velocity(self, client: int, link: int) -> tuple[float, ...]:
        if link == _BASE:
            linear, angular = pybullet.getBaseVelocity(self.id, client)
        else:
            linear, angular = pybullet.getLinkState(self.id, link, 1, 1, client)[6:]
        return linear + angular

    def link(self, name: str | None) -> int:
        if name not in self._links:
            raise unknown_name("link", name, filter(None, self._links))
        return self._links[name]


def _is_urdf(path: Path) -> bool:
    return path.suffix.lower() == ".urdf"


def _load(client: int, path: Path, fixed: bool, flags: int) -> int:
    is_urdf = _is_urdf(path)
    require(is_urdf or not fixed, "fixed_base is for URDF files. An MJCF file fixes a body by giving it no joint.")
    try:
        with quiet():
            if is_urdf:
                return pybullet.loadURDF(str(path), useFixedBase=fixed, flags=flags, physicsClientId=client)
            bodies = pybullet.loadMJCF(str(path), flags=flags, physicsClientId=client)
    except pybullet.error as error:
        raise UserError(f"PyBullet cannot read {path} as {'URDF' if is_urdf else 'MJCF'}, or a mesh of it.") from error
    require(bodies, f"{path} holds no body.")
    return max(bodies, key=lambda body: pybullet.getNumJoints(body, client))  # the others are its surroundings
