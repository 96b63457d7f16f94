"""The mean position of a robot's links, from its joints' angles. Asking PyBullet costs a tenth of a step."""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np

from curvrl.envs.robots.bullet import pybullet

_POSES = 200
_GRID = 2.0**-32  # weights are rounded to it, so that they are the same with any number of BLAS threads


@dataclass(frozen=True)
class Centre:
    """Seen from an anchor link, another's position is a product of rotations: a short sum of waves in the angles."""

    frequencies: np.ndarray  # joints by waves
    phases: np.ndarray
    weights: np.ndarray  # waves by the three axes

    @classmethod
    def fit(cls, client: int, body: int, anchor: int, is_free: bool, driven: list[int]) -> Self:
        """From random poses, in the last of which the robot is left. No driven joint may move the anchor."""
        links = list(range(pybullet.getNumJoints(body, client)))
        infos = [pybullet.getJointInfo(body, link, client) for link in links]
        turning = [info[0] for info in infos if info[2] == pybullet.JOINT_REVOLUTE]
        waves = _frequencies([info[16] for info in infos], driven)
        frequencies = np.hstack([waves, waves])
        phases = np.repeat([0, np.pi / 2], waves.shape[1])
        random = np.random.default_rng(0)
        rows = []
        offsets = []
        for angles in random.uniform(-np.pi, np.pi, (_POSES, len(links))):
            if is_free:
                turn = pybullet.getQuaternionFromEuler(random.uniform(-np.pi, np.pi, 3))
                pybullet.resetBasePositionAndOrientation(body, (0, 0, 0), turn, client)
            for joint in turning:
                pybullet.resetJointState(body, joint, angles[joint], 0, client)
            poses = [state[:2] for state in pybullet.getLinkStates(body, links, 0, 1, client)]
            position, turn = poses[anchor]
            rotation = np.reshape(pybullet.getMatrixFromQuaternion(turn), (3, 3))
            rows.append(np.kron(np.cos(angles[driven] @ frequencies + phases), rotation[:2]))
            offsets.append((np.mean([pose[0] for pose in poses], axis=0) - position)[:2])
        weights = np.linalg.lstsq(np.vstack(rows), np.hstack(offsets))[0].reshape(-1, 3)
        weights = np.round(weights / _GRID) * _GRID
        used = weights.any(axis=1)
        return cls(frequencies[:, used], phases[used], weights[used])

    def offset(self, angles: np.ndarray, rotations: np.ndarray) -> np.ndarray:
        """From the anchor, along the floor. `rotations` has the first two rows of its matrix in each world."""
        # One product for each world, so that the rounding does not depend on their number.
        local = np.cos(angles[:, None] @ self.frequencies + self.phases) @ self.weights
        return (rotations @ local.transpose(0, 2, 1))[:, :, 0]


def _frequencies(parents: list[int], driven: list[int]) -> np.ndarray:
    """A column for each way to add, subtract or leave out the angles on the way to a joint, and one of zeros."""
    columns = [np.zeros(len(driven))]
    for place, joint in enumerate(driven):
        above = []
        while (joint := parents[joint]) >= 0:
            above += [driven.index(joint)] if joint in driven else []
        for signs in itertools.product((-1, 0, 1), repeat=len(above)):
            columns.append(np.zeros(len(driven)))
            columns[-1][[place, *above]] = 1, *signs
    return np.transpose(columns)
