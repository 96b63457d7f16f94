"""The mean position of a robot's links, computed from joint angles, since asking PyBullet costs a tenth of a step."""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np

from curvrl.envs.robots.bullet import pybullet

_POSES = 200  # how many random poses the fit uses
_GRID = 2.0**-32  # weights are rounded to it, so that they are the same with any number of BLAS threads


@dataclass(frozen=True)
class Centre:
    """The mean position of the links relative to one reference link, the anchor, as a function of the joint angles.

    A link's position in the anchor's frame is a product of rotations, and so a short sum of sinusoids ("waves") in the
    angles.
    """

    frequencies: np.ndarray  # (joints, waves)
    phases: np.ndarray  # (waves,)
    weights: np.ndarray  # (waves, 3)

    @classmethod
    def fit(cls, client: int, body: int, anchor: int, is_free: bool, driven: list[int]) -> Self:
        """Fit the weights by least squares on random poses.

        The robot is left in the last of these poses. No driven joint may move the anchor.
        """
        links = list(range(pybullet.getNumJoints(body, client)))
        infos = [pybullet.getJointInfo(body, link, client) for link in links]
        hinges = [info[0] for info in infos if info[2] == pybullet.JOINT_REVOLUTE]
        waves = _frequencies([info[16] for info in infos], driven)
        frequencies = np.hstack([waves, waves])
        phases = np.repeat([0, np.pi / 2], waves.shape[1])
        random = np.random.default_rng(0)
        features = []
        offsets = []
        for angles in random.uniform(-np.pi, np.pi, (_POSES, len(links))):
            if is_free:
                quaternion = pybullet.getQuaternionFromEuler(random.uniform(-np.pi, np.pi, 3))
                pybullet.resetBasePositionAndOrientation(body, (0, 0, 0), quaternion, client)
            for joint in hinges:
                pybullet.resetJointState(body, joint, angles[joint], 0, client)
            poses = [state[:2] for state in pybullet.getLinkStates(body, links, 0, 1, client)]
            position, quaternion = poses[anchor]
            rotation = np.reshape(pybullet.getMatrixFromQuaternion(quaternion), (3, 3))
            features.append(np.kron(np.cos(angles[driven] @ frequencies + phases), rotation[:2]))
            offsets.append((np.mean([pose[0] for pose in poses], axis=0) - position)[:2])
        weights = np.linalg.lstsq(np.vstack(features), np.hstack(offsets))[0].reshape(-1, 3)
        weights = np.round(weights / _GRID) * _GRID
        used = weights.any(axis=1)
        return cls(frequencies[:, used], phases[used], weights[used])

    def offset(self, angles: np.ndarray, rotations: np.ndarray) -> np.ndarray:
        """Return the horizontal offset of the mean position from the anchor, of shape (envs, 2).

        `angles` has shape (envs, joints). `rotations`, of shape (envs, 2, 3), holds the first two rows of the anchor's
        rotation matrix.
        """
        # One matrix product for each environment, so that rounding does not depend on the batch size.
        local = np.cos(angles[:, None] @ self.frequencies + self.phases) @ self.weights
        return (rotations @ local.transpose(0, 2, 1))[:, :, 0]


def _frequencies(parents: list[int], driven: list[int]) -> np.ndarray:
    """Return the frequencies that can occur, of shape (joints, waves).

    The first column is zero. Each other column adds one joint's angle, and adds, subtracts or leaves out the angle of
    each driven joint between it and the root.
    """
    columns = [np.zeros(len(driven))]
    for index, joint in enumerate(driven):
        ancestors = []
        while (joint := parents[joint]) >= 0:
            if joint in driven:
                ancestors.append(driven.index(joint))
        for signs in itertools.product((-1, 0, 1), repeat=len(ancestors)):
            columns.append(np.zeros(len(driven)))
            columns[-1][[index, *ancestors]] = 1, *signs
    return np.transpose(columns)
