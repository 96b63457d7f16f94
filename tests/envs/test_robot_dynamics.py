"""The defaults give a converged and stable simulation in either engine, or an error that names the cause."""

import numpy as np
import pytest
from toy_robots import ENGINES, in_both, joint, light_leg, link, mjcf, play, stilts, urdf, worlds

from curvrl.envs.robots import convergence, scene
from curvrl.errors import TrainingError, UserError

CONTROLS = ("torque", "velocity", "position", "pd")


def finger(folder, dynamics):
    """Write the URDF of three links of 30 g that turn about vertical axes, so that gravity has no effect."""
    parts = [link("world", None)]
    for index, parent in enumerate(["world", "l0", "l1"]):
        origin = f'xyz="{0.04 if index else 0} 0 0"'
        limits = {"lower": -0.5, "upper": 0.5, "effort": 0.7, "velocity": 7}
        parts.append(link(f"l{index}", 0.03, 1e-5, 'xyz="0.02 0 0"'))
        parts.append(joint(f"j{index}", parent, f"l{index}", origin=origin, more=f"<dynamics {dynamics}/>", **limits))
    return urdf(folder, *parts)


@in_both
@pytest.mark.parametrize("action", [(1, 1, 1), (1, -1, 1)])
@pytest.mark.parametrize(
    "dynamics, speed", [('friction="5"', 0), ('damping="3"', 0.7 / 3), ('friction="0.4" damping="3"', 0.3 / 3)]
)
def test_light_links_obey_their_friction_and_damping(engine, action, dynamics, speed, tmp_path):
    with worlds(finger(tmp_path, dynamics), engine) as robots:
        states = play(robots, action, 30)
    np.testing.assert_allclose(states[3:, 3:], [np.multiply(action, speed)] * 27, atol=0.003)
    np.testing.assert_allclose(states[-1, :3], np.multiply(action, speed / 2), atol=0.003)


def chain(folder, random):
    """Write the URDF of an arm with links of 10 g to 50 kg, and return it with its joints' torque limits."""
    count = random.integers(2, 5)
    masses = np.exp(random.uniform(np.log(0.01), np.log(50), count))
    masses[random.choice(count, 2, replace=False)] = 0.01, 50
    lengths = random.uniform(0.05, 0.4, count)
    parts = [link("world", None)]
    efforts = []
    for index, (mass, length) in enumerate(zip(masses, lengths, strict=True)):
        effort = random.uniform(0.5, 2) * 9.8 * masses[index:] @ np.cumsum(lengths[index:])
        damping = effort * random.uniform(0.01, 0.3)
        friction = effort * random.uniform(0.01, 0.2)
        parts.append(link(f"l{index}", mass, mass * length**2 / 12, f'xyz="{length / 2} 0 0"'))
        parts.append(
            joint(
                f"j{index}",
                f"l{index - 1}" if index else "world",
                f"l{index}",
                axis=" ".join(map(str, random.normal(size=3))),
                origin=f'xyz="{lengths[index - 1] if index else 0} 0 0"',
                more=f'<dynamics damping="{damping}" friction="{friction}"/>',
                lower=-random.uniform(0.2, 1),
                upper=random.uniform(0.2, 1),
                effort=effort,
                velocity=random.uniform(2, 12),
            )
        )
        efforts.append(effort)
    return urdf(folder, *parts), np.array(efforts)


@pytest.mark.parametrize("control", CONTROLS)
@pytest.mark.parametrize("seed", range(6))
def test_random_chains_keep_their_limits_and_agree_in_both_engines(seed, control, tmp_path):
    """For a second of random actions, the angles agree to 0.1 rad, and on average to 0.01 rad."""
    random = np.random.default_rng([seed, CONTROLS.index(control)])
    path, efforts = chain(tmp_path, random)
    gains = {"stiffness": 2 * efforts, "damping": 0.1 * efforts, "reach": 1.5} if control == "pd" else {}
    actions = random.uniform(-1, 1, (5, len(efforts)))
    trajectories = []
    for engine in ENGINES:
        with worlds(path, engine, control=control, **gains) as robots:
            angles = np.vstack([play(robots, action, 12) for action in actions])[:, : len(efforts)]
            lower, upper = robots.limits.T
        assert np.maximum(lower - angles, angles - upper).max() < 0.05
        assert np.ptp(angles, axis=0).max() > 0.2
        trajectories.append(angles)
    gaps = np.abs(np.subtract(*trajectories))
    assert gaps.max() < 0.1
    assert gaps.mean() < 0.01


@in_both
def test_a_stand_in_effort_is_refused_and_a_real_strength_is_stable(engine, tmp_path):
    path = light_leg(tmp_path)
    with pytest.raises(UserError, match=r"strength of up to 1000, are too strong for its links\. Set strength"):
        worlds(path, engine, floor=True)
    with worlds(path, engine, floor=True, strength=2.5) as robots:
        for action in np.random.default_rng(0).uniform(-1, 1, (60, 1, 2)):
            robots.step(action)
            assert np.abs(robots.position()).max() < 3
        with pytest.raises(UserError, match="too strong"):
            robots.strength = 1000
        assert robots.strength == 2.5


@in_both
def test_a_diverged_state_raises(engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs a divergence in a file
    with pytest.warns(UserWarning, match="too strong"):
        robots = worlds(light_leg(tmp_path), engine, floor=True, substeps=4)
    with robots as robots, pytest.raises(TrainingError, match=r"unstable.*strength"):
        for action in np.random.default_rng(0).uniform(-1, 1, (60, 1, 2)):
            robots.step(action)


@in_both
def test_a_diverged_base_raises(engine, tmp_path):
    with worlds(stilts(tmp_path), engine, 2) as robots:
        robots.push(1, (0, 0, 1e6))
        with pytest.raises(TrainingError, match="unstable"):
            play(robots, 0, 1)


def test_a_robot_that_only_mujoco_solves_defaults_to_it(tmp_path, monkeypatch):
    monkeypatch.setattr(convergence, "_MORE_ITERATIONS", (51,))
    path = finger(tmp_path, 'friction="5"')
    with pytest.raises(UserError, match=r"does not converge in 51 iterations\. Use the engine mujoco"):
        worlds(path, "pybullet")
    with worlds(path) as robots:
        assert robots.engine == "mujoco"
        np.testing.assert_allclose(play(robots, 1, 10), 0, atol=1e-3)


def test_a_costly_simulation_in_the_default_engine_gets_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(scene, "_NOTABLE_COST", 1)
    with pytest.warns(UserWarning, match="is much faster"), worlds(finger(tmp_path, 'friction="5"')) as robots:
        assert robots.solver_iterations > 50


def test_a_tasks_own_solver_iterations_are_kept_with_a_warning(tmp_path):
    with (
        pytest.warns(UserWarning) as caught,
        worlds(finger(tmp_path, 'friction="5"'), solver_iterations=5, substeps=4) as robots,
    ):
        assert any("does not converge in 5 iterations" in str(warning.message) for warning in caught)
        assert (robots.engine, robots.solver_iterations) == ("pybullet", 5)


@in_both
def test_a_wheel_without_a_limit_turns_under_velocity_control(engine, tmp_path):
    spin = '<joint name="spin" type="continuous"><parent link="world"/><child link="wheel"/><axis xyz="0 0 1"/></joint>'
    path = urdf(tmp_path, link("world", None), link("wheel", 0.03, 2e-5), spin)
    with worlds(path, engine, control="velocity", strength=6) as robots:
        np.testing.assert_allclose(play(robots, 0.5, 60)[-1], [3, 3], rtol=1e-3)
    with pytest.raises(UserError, match="no speed limit: set strength"):
        worlds(path, engine, control="velocity")


@in_both
@pytest.mark.parametrize("control", ["torque", "velocity"])
def test_armature_friction_and_motor_add_up_on_a_light_link(engine, control, tmp_path):
    body = """<body><joint name="j" armature="2" frictionloss="1" actuatorfrcrange="-5 5"/>
      <inertial pos="0 0 0" mass="0.01" diaginertia="1e-5 1e-5 1e-5"/></body>"""
    with worlds(mjcf(tmp_path, body), engine, control=control, strength=5, step_seconds=0.02) as robots:
        assert play(robots, 1, 25)[-1, 1] == pytest.approx((5 - 1) / 2 * 0.5, rel=0.01)
