"""No unit, no start at zero and no outlier changes what is learned; and statistics travel with the policy."""

import functools
import json
import sys

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize
from toy_envs import Anything, Point, Points

from curvrl.agents import TRPO
from curvrl.agents.files.transfer import transfer_weights
from curvrl.agents.policy.moments import Moments
from curvrl.envs import make_vec_env
from curvrl.runs.policy import load_policy

SETTINGS = {
    "score": {"n_steps": 16, "n_critic_updates": 5, "batch_size": 64, "target_kl": 0.05},
    "pathwise": {
        "batch_size": 64,
        "actor_layers": (16,),
        "critic_layers": (32, 32),
        "n_critic_updates": 4,
        "learning_rate": 0.005,
    },
}
BOTH = pytest.mark.parametrize("gradient", SETTINGS)


def agent_for(gradient, **options):
    env = make_vec_env(Points, 16, workers=1, env_kwargs=options)
    return TRPO("MlpPolicy", env, gradient=gradient, gamma=0.8, seed=0, **SETTINGS[gradient])


def score(agent, seen=1.0, **_):
    return evaluate_policy(agent, make_vec_env(Points, 32, workers=1, env_kwargs={"seen": seen}), 32)[0]


@functools.cache
def usual(gradient):
    return agent_for(gradient).learn(5000)


@BOTH
@pytest.mark.parametrize(
    "options",
    [
        {"paid": 1e-3, "seen": 1e3},
        {"paid": 1e3, "seen": 1e-3},
        {"paid": 1e3, "quiet_until": 2700},
        {"outlier": "paid"},
        {"outlier": "seen"},
    ],
    ids=str,
)
def test_it_learns_the_same(gradient, options):
    agent = agent_for(gradient, **options).learn(5000 + options.get("quiet_until", 0))
    assert score(agent, **options) == pytest.approx(score(usual(gradient)), abs=0.5)
    assert score(usual(gradient)) > 6.8  # standing still gives 2


@BOTH
@pytest.mark.parametrize("options", [{"paid": 1e3, "seen": 1e-3}, {"paid": 1e-3, "seen": 1e3}], ids=str)
def test_weights_from_other_scales_do_as_well_as_fresh_ones(gradient, options):
    fresh = agent_for(gradient, **options)
    tuned = agent_for(gradient, **options)
    transfer_weights(usual(gradient), tuned, needs_all=False)
    assert score(tuned.learn(2000), **options) > max(score(fresh.learn(2000), **options) - 0.1, 6.5)


def test_weights_keep_their_place_within_other_bounds():
    other = TRPO("MlpPolicy", Point(10, 30), gradient="score")
    transfer_weights(earlier := usual("score"), other, needs_all=False)
    ours, theirs = (own.predict(np.float32([0.2, -0.1]), deterministic=True)[0] for own in (other, earlier))
    np.testing.assert_allclose(ours, 20 + 10 * theirs, atol=1e-4)


def test_a_rare_flag_stands_five_deviations_high_and_other_numbers_keep_their_variance():
    rare = np.arange(10_000) % 500 == 0
    rows = np.column_stack([rare, -30.0 * rare, rare * np.linspace(1, 2, len(rare)), np.arange(len(rare)) % 2])
    (moments := Moments(4)).add(rows)
    assert np.abs(rows[0] - moments.mean)[:2] / np.sqrt(moments.var[:2]) == pytest.approx([5, 5])
    assert moments.var[2:] == pytest.approx(rows.var(0)[2:])


@pytest.mark.parametrize("seed", range(5))
def test_moments_are_numpys_but_for_an_outlier(seed):
    random = np.random.default_rng(seed)
    moments = Moments(3)
    rows = random.normal([0, 1e6, 1e-9], [1e-6, 1, 1e-12], (4000, 3))
    wild = rows.copy()
    wild[random.integers(4000), 0] = 1e4
    for part in np.split(wild, np.sort(random.integers(3000, size=9))):
        moments.add(part)
    np.testing.assert_allclose(moments.var, rows.var(0), rtol=0.05)
    np.testing.assert_allclose((moments.mean - rows.mean(0)) / rows.std(0), 0, atol=0.02)


def test_a_rare_flag_and_values_that_grow_for_good_are_believed():
    moments = Moments(2)
    rows = np.random.default_rng(0).normal(size=(4000, 2))
    rows[:, 0], rows[2500:, 1] = np.arange(4000) == 777, 1000 * rows[2500:, 1]
    for part in np.split(rows, 20):
        moments.add(part)
    np.testing.assert_allclose(moments.var, [(1 / 5) ** 2, rows[:, 1].var()], rtol=1e-3)


def test_a_sensor_that_never_moved_in_training_moves_no_action():
    space = gym.spaces.Box(-np.inf, np.inf, (3,))
    env = gym.wrappers.TransformObservation(Point(), lambda own: np.float32([*own, 9.81]), space)
    agent = TRPO("MlpPolicy", env, gradient="score", n_steps=64).learn(128)
    np.testing.assert_array_equal(*agent.predict(np.float32([[1, 1, 9.81], [1, 1, 9.83]]), deterministic=True)[0])


def shifted():
    return gym.wrappers.TransformObservation(Point(), lambda own: 100 * own + 50, gym.spaces.Box(-999, 999, (2,)))


def as_cleanrl():
    env = gym.wrappers.NormalizeObservation(shifted())
    env = gym.wrappers.TransformObservation(env, lambda own: np.clip(own, -10, 10), env.observation_space)
    return gym.wrappers.NormalizeReward(env)


@pytest.mark.parametrize(
    "make",
    [
        lambda: make_vec_env(as_cleanrl, 2, workers=1),
        lambda: DummyVecEnv([as_cleanrl] * 2),
        lambda: gym.vector.SyncVectorEnv([as_cleanrl] * 2),
        lambda: gym.wrappers.vector.NormalizeObservation(gym.vector.SyncVectorEnv([shifted] * 2)),
    ],
)
def test_under_gymnasiums_normalisers_the_policy_has_the_statistics_of_raw_observations(make):
    normaliser = TRPO("MlpPolicy", make(), n_steps=128, preset="plain").learn(256).trainer.policy.normaliser
    assert normaliser.var.sqrt().min() > 50 and normaliser.var.sqrt().max() < 200


def test_a_run_under_gymnasiums_normalisers_scores_the_same_without_them(curvrl, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    flags = "--gradient score --n-envs 4 --n-steps 32 --steps 2000 --workers 1 --eval-episodes 0"
    curvrl(f"train --env mine:as_cleanrl {flags} --out run")
    wrapped = json.loads(curvrl("evaluate run --json"))["mean_return"]
    bare = TRPO.load(tmp_path / "run")
    assert wrapped > 5 and evaluate_policy(bare, make_vec_env(shifted, 10, 2**32, workers=1), 10)[0] == pytest.approx(
        wrapped, abs=1e-4
    )


def test_a_vec_monitor_around_a_vec_normalize_logs_raw_returns():
    env = VecMonitor(VecNormalize(DummyVecEnv([lambda: gym.wrappers.TransformReward(Point(), lambda _: 7)])))
    assert {own["r"] for own in TRPO("MlpPolicy", env, n_steps=16).learn(32).ep_info_buffer} == {56}


def test_a_vec_normalizes_statistics_apply_in_a_new_one_and_without_one(tmp_path):
    env = VecNormalize(make_vec_env(shifted, workers=1))
    raw = np.float32([[80, 10]])
    agent = TRPO("MlpPolicy", env, gradient="score", n_steps=64).learn(128)
    agent.save(tmp_path / "model")
    expected = agent.predict(env.normalize_obs(raw), deterministic=True)[0]
    new = VecNormalize(make_vec_env(shifted))
    np.testing.assert_array_equal(
        TRPO.load(tmp_path / "model", new).predict(new.normalize_obs(raw), deterministic=True)[0], expected
    )
    np.testing.assert_allclose(
        TRPO.load(tmp_path / "model", shifted()).predict(raw, deterministic=True)[0], expected, atol=1e-6
    )
    for read, seen in ((TRPO.load, env.normalize_obs(raw)), (load_policy, raw)):
        np.testing.assert_allclose(read(tmp_path / "model").predict(seen, deterministic=True)[0], expected, atol=1e-6)


def test_a_vec_normalize_beneath_a_frame_stack_is_exported(tmp_path):
    env = VecFrameStack(inner := VecNormalize(DummyVecEnv([shifted])), 2)
    agent = TRPO("MlpPolicy", env, gradient="score", n_steps=64).learn(64)
    agent.export(tmp_path / "policy.onnx")
    inner.training = False
    seen = env.reset()
    found = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(
        None, {"observation": np.float32([[0, 0, *inner.get_original_obs()[0]]])}
    )
    np.testing.assert_allclose(found[0], agent.predict(seen, deterministic=True)[0], atol=1e-6)


def test_choices_of_another_integer_type_are_saved_and_go_on(tmp_path):
    def make():
        return Anything(*[gym.spaces.Discrete(3, dtype=np.int32)] * 2)

    TRPO("MlpPolicy", make(), n_steps=8).learn(8).save(tmp_path / "model")
    assert TRPO.load(tmp_path / "model", make()).learn(8).action_space.dtype == np.int32
