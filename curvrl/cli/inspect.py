"""Say what will be simulated of a robot's file, try it in each engine, and report what looks wrong."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from curvrl.cli.parser import Parser
from curvrl.common.files import atomic_write
from curvrl.common.settings import Settings
from curvrl.common.tables import markdown
from curvrl.errors import require


class _Request(Settings):
    file: str
    """A URDF, xacro or MJCF file: a path, or a name in pybullet_data."""
    xacro_args: dict[str, Any] = Field(default_factory=dict)
    """The values of a xacro file's arguments."""
    fixed_base: bool = False
    """Fix the base of a URDF robot."""
    control: Literal["torque", "velocity", "position"] | None = None
    """What an action sets, in place of a torque or the file's actuators."""
    strength: float | None = None
    """The torque or speed of a full action, or a servo's torque limit, in place of the file's."""
    picture: Path | None = None
    """Also draw the robot as it starts, in this .png or .jpg file."""
    as_json: bool = False


def run(arguments: Sequence[str]) -> int:
    parser = Parser("curvrl inspect", __doc__)
    parser.add_settings(_Request, skip=["as_json"], positional="file")
    parser.add_argument("--json", dest="as_json", action="store_true", help="Print one JSON object.")
    request = _Request.parse(parser.read(arguments))
    picture = request.picture
    require(
        not picture or picture.suffix.lower() in (".png", ".jpg", ".jpeg"), "The picture must be a .png or .jpg file."
    )

    from curvrl.envs.robots.files.reading import read_robot
    from curvrl.envs.robots.inspection import inspect_robot, render_robot

    robot = read_robot(request.file, request.fixed_base, request.xacro_args)
    if picture:
        import imageio.v3 as imageio

        data = imageio.imwrite("<bytes>", render_robot(robot), extension=picture.suffix.lower())
        picture.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(picture) as file:
            file.write(data)
    report = inspect_robot(robot, request.model_dump(include={"xacro_args", "fixed_base", "control", "strength"}))
    print(json.dumps(report) if request.as_json else _format_report(robot.path.name, report))
    return 0


def _format_report(name: str, report: dict[str, Any]) -> str:
    base = f"the {'free' if report['base_is_free'] else 'attached'} base {report['base']!r}"
    parts = [
        f"{name}: a mass of {report['mass']:.5g} kg, {base}, and {report['actions']} actions, in {report['engine']}."
    ]
    numbers = ("torque", "speed", "damping", "friction")
    joints = [
        [joint["name"], joint["kind"], *joint["limits"], *(joint[key] for key in numbers)] for joint in report["joints"]
    ]
    actuators = [
        [actuator["name"], *actuator["range"], ", ".join(actuator["joints"])] for actuator in report["actuators"]
    ]
    trials = [
        [engine, result["timestep"], result["solver_iterations"] or "", result["overshoot"]]
        for engine, result in report["engines"].items()
        if not result["error"]
    ]
    tables = [
        (["driven joint", "kind", "lowest", "highest", *numbers], joints),
        (["actuator", "lowest", "highest", "joints"], actuators),
        (["tried in", "timestep", "solver iterations", "most beyond a limit"], trials),
    ]
    for header, rows in tables:
        if rows:
            parts.append(markdown(header, [[_format_cell(value) for value in row] for row in rows]).rstrip())
    if report["disagreement"] is not None:
        parts.append(f"Without contacts, the engines' joint positions differ by up to {report['disagreement']:.2g}.")
    lines = [f"problem: {problem}" for problem in report["problems"]] or ["Nothing looks wrong."]
    return "\n\n".join([*parts, "\n".join(lines + [f"note: {note}" for note in report["notes"]])])


def _format_cell(value: str | float | None) -> str:
    if value is None:
        return "none"
    return str(value) if isinstance(value, str | int) else f"{value:.4g}"
