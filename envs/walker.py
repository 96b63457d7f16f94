"""One walking robot on a floor: the calls into PyBullet, and nothing of rewards."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pybullet_data

from curvrl.envs.bullet import Client, pybullet
from curvrl.envs.robots import Robot

STEP_SECONDS = 0.0165
_TARGET_X = 1000.0
_DATA = Path(pybullet_data.getDataPath())


class Walker:
    def __init__(self, robot: Robot) -> None:
        self.client = Client()
        world = self.client.id
        pybullet.setGravity(0, 0, -9.8, world)
        pybullet.setDefaultContactERP(0.9, world)
        pybullet.setPhysicsEngineParameter(
            fixedTimeStep=STEP_SECONDS,
            numSolverIterations=5,
            numSubSteps=4,
            deterministicOverlappingPairs=1,
            physicsClientId=world,
        )
        (self._floor,) = pybullet.loadSDF(str(_DATA / "plane_stadium.sdf"), physicsClientId=world)
        pybullet.changeDynamics(self._floor, -1, lateralFriction=0.8, restitution=0.5, physicsClientId=world)
        flags = (
            pybullet.URDF_USE_SELF_COLLISION
            | pybullet.URDF_USE_SELF_COLLISION_EXCLUDE_ALL_PARENTS
            | pybullet.URDF_GOOGLEY_UNDEFINED_COLORS
        )
        (self._body,) = pybullet.loadMJCF(str(_DATA / "mjcf" / robot.model), flags=flags, physicsClientId=world)

        self._links = list(range(pybullet.getNumJoints(self._body, world)))
        infos = [pybullet.getJointInfo(self._body, link, world) for link in self._links]
        for link in self._links:  # PyBullet starts every joint with a motor that holds it still
            pybullet.setJointMotorControl2(
                self._body,
                link,
                pybullet.POSITION_CONTROL,
                positionGain=0.1,
                velocityGain=0.1,
                force=0,
                physicsClientId=world,
            )
        driven = [info for info in infos if not info[1].startswith((b"ignore", b"jointfix"))]
        self.joints = [info[0] for info in driven]
        self.limits = np.array([info[8:10] for info in driven])
        self.full_torque = np.array([robot.power * robot.gears.get(info[1].decode(), 100) for info in driven])
        link_named = {info[12].decode(): info[0] for info in infos}
        self._feet = [link_named[name] for name in robot.feet]
        self._torso = link_named.get("torso")  # None where the torso is the free base
        self._start = pybullet.saveState(world)

    def reset(self, angles: Sequence[float]) -> None:
        pybullet.restoreState(self._start, physicsClientId=self.client.id)
        for joint, angle in zip(self.joints, angles, strict=True):
            pybullet.resetJointState(self._body, joint, angle, 0, self.client.id)

    def advance(self, torques: Sequence[float]) -> list[bool]:
        """Simulate one step, and tell which feet then touch the floor."""
        world = self.client.id
        pybullet.setJointMotorControlArray(
            self._body, self.joints, pybullet.TORQUE_CONTROL, forces=torques, physicsClientId=world
        )
        pybullet.stepSimulation(world)
        touching = [point[3] for point in pybullet.getContactPoints(self._body, self._floor, -2, -2, world)]
        return [foot in touching for foot in self._feet]

    def sense(self) -> list[float]:
        """Distance to the target; height, heading (2), velocity (3), roll, pitch; each angle and speed."""
        world = self.client.id
        links = pybullet.getLinkStates(self._body, self._links, 0, 0, world)
        if self._torso is None:
            position, orientation = pybullet.getBasePositionAndOrientation(self._body, world)
            vx, vy, vz = pybullet.getBaseVelocity(self._body, world)[0]
            x, y, parts = position[0], position[1], len(links) + 2
        else:
            torso = pybullet.getLinkState(self._body, self._torso, 1, 0, world)
            position, orientation, (vx, vy, vz) = torso[0], torso[1], torso[6]
            x, y, parts = 0.0, 0.0, len(links) + 1
        # The benchmark's position is the mean over all parts and the floor, which lies at the origin.
        for link in links:
            x += link[0][0]
            y += link[0][1]
        ahead, aside = _TARGET_X - x / parts, -y / parts
        roll, pitch, yaw = pybullet.getEulerFromQuaternion(orientation)
        bearing = math.atan2(aside, ahead) - yaw
        cos, sin = math.cos(yaw), math.sin(yaw)
        readings = [math.hypot(ahead, aside), position[2], math.sin(bearing), math.cos(bearing)]
        readings += (cos * vx + sin * vy, cos * vy - sin * vx, vz, roll, pitch)
        for joint in pybullet.getJointStates(self._body, self.joints, world):
            readings += joint[:2]
        return readings

    def photograph(self) -> np.ndarray:
        if self._torso is None:
            x, y, _ = pybullet.getBasePositionAndOrientation(self._body, self.client.id)[0]
        else:
            x, y, _ = pybullet.getLinkState(self._body, self._torso, 0, 0, self.client.id)[0]
        return self.client.photograph((x, y - 3.2, 1.6), (x, y, 0.7), (320, 240))
