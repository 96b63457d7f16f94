"""`curvrl inspect` builds a robot as a task would, and drives it in both engines."""

import json

import pytest
from toy_robots import joint, light_leg, link, mjcf, stilts, urdf, wheel, worlds

from curvrl.envs.robots.engines import bullet_engine
from curvrl.errors import UserError

SLIDER = '<body><joint name="j" type="slide" axis="1 0 0" {}/><geom size="0.1" mass="1"/></body>'


@pytest.fixture
def report(curvrl):
    return lambda path, flags="": json.loads(curvrl(f"inspect {path} --json {flags}"))


def test_a_sound_robot_is_tried_in_both_engines(report, tmp_path):
    result = report(stilts(tmp_path))
    assert (result["engine"], result["problems"]) == ("pybullet", [])
    assert {name: engine["error"] for name, engine in result["engines"].items()} == {"pybullet": None, "mujoco": None}
    assert result["disagreement"] < 1e-3


def test_a_stand_in_effort_is_a_problem_until_a_strength_is_given(curvrl, report, tmp_path):
    text = curvrl(f"inspect {light_leg(tmp_path)}")
    assert "too strong for its links" in text
    assert "Nothing looks wrong" not in text
    assert report(light_leg(tmp_path), "--strength 0.1 --fixed-base")["problems"] == []


def broken_mesh(folder):
    (folder / "part.obj").write_text("no mesh")
    parts = link("base", shape='<mesh filename="part.obj"/>'), link("arm"), joint("j", "base", "arm")
    return urdf(folder, *parts)


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: wheel(folder, effort=None),
        lambda folder: wheel(folder, acceleration=5),
        lambda folder: urdf(folder, link("block", shape='<sphere radius="1"/>')),
        lambda folder: mjcf(folder, SLIDER.format(""), '<actuator><motor joint="j"/></actuator>'),
        lambda folder: mjcf(folder, SLIDER.format("")),
        broken_mesh,
    ],
    ids=["no effort", "unread attribute", "no joint", "no ctrlrange", "no actuator", "broken mesh"],
)
def test_a_file_that_a_task_refuses_has_that_problem(write, report, tmp_path):
    path = write(tmp_path)
    with pytest.raises(UserError) as refusal:
        worlds(path)
    assert any(problem in str(refusal.value) for problem in report(path)["problems"])


def test_an_unstable_mjcf_file_is_a_problem(report, tmp_path):
    servo = '<actuator><position joint="j" kp="1e8" ctrlrange="-1 1"/></actuator>'
    result = report(mjcf(tmp_path, SLIDER.format(""), servo))
    assert "unstable" in result["engines"]["mujoco"]["error"]
    assert "In mujoco, with random actions: The simulation" in result["problems"][0]


def test_a_violated_limit_is_a_problem(report, tmp_path):
    motor = '<actuator><motor joint="j" ctrlrange="-100 100"/></actuator>'
    result = report(mjcf(tmp_path, SLIDER.format('range="-0.1 0.1" solreflimit="1 1"'), motor))
    assert result["engines"]["mujoco"]["overshoot"] > 0.1
    assert any("joint 'j' passes its limit" in problem for problem in result["problems"])


def test_a_disagreement_between_the_engines_is_a_problem(report, tmp_path, monkeypatch):
    monkeypatch.setattr(bullet_engine, "add_friction", lambda *arguments: None)
    result = report(wheel(tmp_path, 0.01, more='<dynamics friction="20"/>'))
    assert [problem[:20] for problem in result["problems"]] == ["The engines disagree"]


def test_a_refusal_by_the_other_engine_is_a_note(report, tmp_path):
    motor = '<actuator><motor joint="j" ctrlrange="-1 1"/></actuator>'
    result = report(mjcf(tmp_path, SLIDER.format('stiffness="5"'), motor))
    assert (result["problems"], result["disagreement"]) == ([], None)
    assert "the spring of 'j'" in result["engines"]["pybullet"]["error"] in result["notes"][-1]
