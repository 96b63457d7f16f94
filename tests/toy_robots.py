"""Files of small robots for tests, and a task that observes their joints and gives no reward."""

import re
from contextlib import closing
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import pytest

from curvrl.envs import RobotWorlds

ENGINES = ("pybullet", "mujoco")
GYMNASIUM = Path(gymnasium.__file__).parent / "envs/mujoco/assets"
in_both = pytest.mark.parametrize("engine", ENGINES)


class JointStateTask(RobotWorlds):
    def observe(self):
        return np.hstack([self.angles, self.speeds])

    def reward(self, actions):
        return np.zeros(self.count)


def task(model, **settings):
    """Return a task class for a robot's file, with `settings` as its class attributes."""
    return type("Task", (JointStateTask,), {"model": model, **settings})


def worlds(model, engine=None, count=1, **settings):
    """Build `count` environments of such a task, as a context manager that closes them."""
    return closing(task(model, **settings)(count, engine=engine))


def play(robots, action, steps):
    """Repeat one action for `steps` steps, and return the first environment's observations."""
    actions = np.ones((robots.count, *robots.action_space.shape)) * action
    return np.array([robots.step(actions).observations[0] for _ in range(steps)])


def link(name, mass=1.0, inertia=0.1, origin="", shape="", more=""):
    moments = inertia if isinstance(inertia, str) else " ".join(f'i{axis * 2}="{inertia}"' for axis in "xyz")
    inertial = (
        "" if mass is None else f'<inertial><origin {origin}/><mass value="{mass}"/><inertia {moments}/></inertial>'
    )
    collision = f"<collision><geometry>{shape}</geometry></collision>" if shape else ""
    return f'<link name="{name}">{inertial}{collision}{more}</link>'


def joint(name, parent, child, kind="revolute", axis="0 0 1", origin="", more="", **limit):
    limit = {"lower": -3, "upper": 3, "effort": 10, "velocity": 50} | limit
    limits = " ".join(f'{key}="{value}"' for key, value in limit.items() if value is not None)
    ends = f'<parent link="{parent}"/><child link="{child}"/><origin {origin}/><axis xyz="{axis}"/>'
    return f'<joint name="{name}" type="{kind}">{ends}<limit {limits}/>{more}</joint>'


def urdf(folder, *parts):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "robot.urdf"
    path.write_text('<?xml version="1.0"?>\n<robot name="toy">\n' + "\n".join(parts) + "\n</robot>\n", "utf-8")
    return path


def wheel(folder, inertia=0.5, **settings):
    """Write the URDF of one link that turns about the vertical axis through its centre."""
    box = '<box size="0.1 0.1 0.1"/>'
    return urdf(
        folder, link("world", None), link("wheel", 1, inertia, shape=box), joint("spin", "world", "wheel", **settings)
    )


def stilts(folder):
    """Write the URDF of a free robot of 3 kg, whose two legs end 0.5 m below its body."""
    foot = '<collision><origin xyz="0 0 -0.45"/><geometry><box size="0.4 0.1 0.1"/></geometry></collision>'
    parts = [link("body", shape='<box size="0.1 0.3 0.1"/>', origin='xyz="0 0 0.02" rpy="0.3 0.2 0.1"')]
    for side, y in (("left", 0.2), ("right", -0.2)):
        parts += [link(side, origin='xyz="0 0 -0.45"', inertia=0.02, more=foot)]
        parts += [joint(f"{side}_hip", "body", side, axis="0 1 0", origin=f'xyz="0 {y} 0"', lower=-1, upper=1)]
    return urdf(folder, *parts)


def light_leg(folder):
    """Write the URDF of a body on a leg of two 150 g links, with the stand-in 1000 for every effort and velocity."""
    stand_ins = {"axis": "0 1 0", "lower": -10, "upper": 10, "effort": 1000, "velocity": 1000}
    return urdf(
        folder,
        link("body", 1.2, 0.01, shape='<box size="0.3 0.2 0.05"/>'),
        link("thigh", 0.15, 4e-4, 'xyz="0 0 -0.08"'),
        link("shank", 0.15, 4e-4, 'xyz="0 0 -0.08"', shape='<sphere radius="0.02"/>'),
        joint("hip", "body", "thigh", **stand_ins),
        joint("knee", "thigh", "shank", origin='xyz="0 0 -0.16"', **stand_ins),
    )


def mjcf(folder, bodies, more=""):
    path = folder / "robot.xml"
    path.write_text(f"<mujoco>{more}<worldbody>{bodies}</worldbody></mujoco>")
    return path


def read_by_mujoco(path):
    """Compile a URDF with MuJoCo's own reader, without its shapes and with a fixed base."""
    text = re.sub(
        r"<!--.*?-->|<(visual|collision|contact)\b.*?</\1>|<mimic[^>]*>", "", path.read_text(), flags=re.DOTALL
    )
    spec = mujoco.MjSpec.from_string(text.strip())
    spec.compiler.fusestatic = False
    return spec.compile()
