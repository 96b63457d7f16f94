"""Learning is robust to units, initial zeros and outliers, and the normaliser's statistics stay with the policy."""

import functools
import json
import sys

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from driving import holds_for_most_seeds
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
BOTH_LEARNERS = pytest.mark.parametrize("gradient", SETTINGS)


def agent_for(gradient, seed=0, **options):
    env = make_vec_env(Points, 16, workers=1, env_kwargs=options)
    return TRPO("MlpPolicy", env, gradient=gradient, gamma=0.8, seed=seed, **SETTINGS[gradient])


def mean_return(agent, **options):
    """Returns the mean return on `Points`, with the observation scale of `options` and unscaled rewards."""
    env = make_vec_env(Points, 32, workers=1, env_kwargs={"seen": options.get("seen", 1.0)})
    return evaluate_policy(agent, env, 32)[0]


@functools.cache
def baseline(gradient):
    """Returns an agent that was trained on the unmodified `Points`."""
    return agent_for(gradient).learn(5000)


@BOTH_LEARNERS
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
def test_units_initial_zeros_and_outliers_do_not_change_the_return(gradient, options):
    def matches_baseline(seed):
        agent = agent_for(gradient, seed, **options).learn(5000 + options.get("quiet_until", 0))
        return mean_return(agent, **options) == pytest.approx(mean_return(baseline(gradient)), abs=0.5)

    assert holds_for_most_seeds(matches_baseline) if "quiet_until" in options else matches_baseline(0)
    assert mean_return(baseline(gradient)) > 6.8  # standing still gives 2


@BOTH_LEARNERS
@pytest.mark.parametrize("options", [{"paid": 1e3}, {"paid": 1e-3}], ids=str)
def test_weights_from_other_reward_scales_do_as_well_as_fresh_ones(gradient, options):
    fresh = agent_for(gradient, **options)
    tuned = agent_for(gradient, **options)
    transfer_weights(baseline(gradient), tuned, needs_all=False)
    assert mean_return(tuned.learn(2000), **options) > max(mean_return(fresh.learn(2000), **options) - 0.1, 6.5)


@BOTH_LEARNERS
@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_observations_in_other_units_are_refused_for_inherited_weights_and_named_after_a_load(gradient, unit, tmp_path):
    tuned = agent_for(gradient, seen=unit)
    transfer_weights(baseline(gradient), tuned, needs_all=False)
    with pytest.raises(ValueError, match=r"times as large .*TransformObservation"):
        tuned.learn(5000)
    baseline(gradient).save(tmp_path / "model")
    with pytest.warns(UserWarning, match="times as large"):
        TRPO.load(tmp_path / "model", tuned.env).learn(1024)


def test_transferred_weights_give_actions_rescaled_to_the_new_bounds():
    target = TRPO("MlpPolicy", Point(10, 30), gradient="score")
    source = baseline("score")
    transfer_weights(source, target, needs_all=False)
    target_action, source_action = (
        model.predict(np.float32([0.2, -0.1]), deterministic=True)[0] for model in (target, source)
    )
    np.testing.assert_allclose(target_action, 20 + 10 * source_action, atol=1e-4)


def test_a_rare_flag_is_normalised_to_five_and_other_features_keep_their_variance():
    rare = np.arange(10_000) % 500 == 0
    rows = np.column_stack([rare, -30.0 * rare, rare * np.linspace(1, 2, len(rare)), np.arange(len(rare)) % 2])
    moments = Moments(4)
    moments.add(rows)
    assert np.abs(rows[0] - moments.mean)[:2] / np.sqrt(moments.var[:2]) == pytest.approx([5, 5])
    assert moments.var[2:] == pytest.approx(rows.var(0)[2:])


@pytest.mark.parametrize("seed", range(5))
def test_moments_match_numpys_and_ignore_an_outlier(seed):
    rng = np.random.default_rng(seed)
    moments = Moments(3)
    rows = rng.normal([0, 1e6, 1e-9], [1e-6, 1, 1e-12], (4000, 3))
    with_outlier = rows.copy()
    with_outlier[rng.integers(4000), 0] = 1e4
    for part in np.split(with_outlier, np.sort(rng.integers(3000, size=9))):
        moments.add(part)
    np.testing.assert_allclose(moments.var, rows.var(0), rtol=0.05)
    np.testing.assert_allclose((moments.mean - rows.mean(0)) / rows.std(0), 0, atol=0.02)


def test_a_rare_flag_and_a_lasting_change_of_scale_are_not_treated_as_outliers():
    moments = Moments(2)
    rows = np.random.default_rng(0).normal(size=(4000, 2))
    rows[:, 0] = np.arange(4000) == 777
    rows[2500:, 1] *= 1000
    for part in np.split(rows, 20):
        moments.add(part)
    np.testing.assert_allclose(moments.var, [(1 / 5) ** 2, rows[:, 1].var()], rtol=1e-3)


def test_a_feature_that_was_constant_in_training_does_not_affect_the_action():
    space = gym.spaces.Box(-np.inf, np.inf, (3,))
    env = gym.wrappers.TransformObservation(Point(), lambda obs: np.float32([*obs, 9.81]), space)
    agent = TRPO("MlpPolicy", env, gradient="score", n_steps=64).learn(128)
    np.testing.assert_array_equal(*agent.predict(np.float32([[1, 1, 9.81], [1, 1, 9.83]]), deterministic=True)[0])


def shifted():
    return gym.wrappers.TransformObservation(Point(), lambda obs: 100 * obs + 50, gym.spaces.Box(-999, 999, (2,)))


def as_cleanrl():
    """Returns `shifted()` in the normalising wrappers that CleanRL uses."""
    env = gym.wrappers.NormalizeObservation(shifted())
    env = gym.wrappers.TransformObservation(env, lambda obs: np.clip(obs, -10, 10), env.observation_space)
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
    wrapped_return = json.loads(curvrl("evaluate run --json"))["mean_return"]
    agent = TRPO.load(tmp_path / "run")
    assert wrapped_return > 5
    bare_return = evaluate_policy(agent, make_vec_env(shifted, 10, 2**32, workers=1), 10)[0]
    assert bare_return == pytest.approx(wrapped_return, abs=1e-4)


def test_a_vec_monitor_around_a_vec_normalize_logs_raw_returns():
    env = VecMonitor(VecNormalize(DummyVecEnv([lambda: gym.wrappers.TransformReward(Point(), lambda _: 7)])))
    assert {episode["r"] for episode in TRPO("MlpPolicy", env, n_steps=16).learn(32).ep_info_buffer} == {56}


def test_a_vec_normalizes_statistics_apply_in_a_new_one_and_without_one(tmp_path):
    env = VecNormalize(make_vec_env(shifted, workers=1))
    raw = np.float32([[80, 10]])
    agent = TRPO("MlpPolicy", env, gradient="score", n_steps=64).learn(128)
    agent.save(tmp_path / "model")
    expected = agent.predict(env.normalize_obs(raw), deterministic=True)[0]
    new_env = VecNormalize(make_vec_env(shifted))
    np.testing.assert_array_equal(
        TRPO.load(tmp_path / "model", new_env).predict(new_env.normalize_obs(raw), deterministic=True)[0], expected
    )
    np.testing.assert_allclose(
        TRPO.load(tmp_path / "model", shifted()).predict(raw, deterministic=True)[0], expected, atol=1e-6
    )
    for read, obs in ((TRPO.load, env.normalize_obs(raw)), (load_policy, raw)):
        np.testing.assert_allclose(read(tmp_path / "model").predict(obs, deterministic=True)[0], expected, atol=1e-6)


def test_a_vec_normalize_beneath_a_frame_stack_is_exported(tmp_path):
    env = VecFrameStack(inner := VecNormalize(DummyVecEnv([shifted])), 2)
    agent = TRPO("MlpPolicy", env, gradient="score", n_steps=64).learn(64)
    agent.export(tmp_path / "policy.onnx")
    inner.training = False
    obs = env.reset()
    raw_stack = np.float32([[0, 0, *inner.get_original_obs()[0]]])
    outputs = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"observation": raw_stack})
    np.testing.assert_allclose(outputs[0], agent.predict(obs, deterministic=True)[0], atol=1e-6)


def test_int32_discrete_spaces_are_saved_and_training_continues(tmp_path):
    def make():
        return Anything(*[gym.spaces.Discrete(3, dtype=np.int32)] * 2)

    TRPO("MlpPolicy", make(), n_steps=8).learn(8).save(tmp_path / "model")
    assert TRPO.load(tmp_path / "model", make()).learn(8).action_space.dtype == np.int32
