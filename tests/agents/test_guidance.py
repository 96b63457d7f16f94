"""Imitation of demonstrations."""

import dataclasses
import functools

import minari
import numpy as np
import pytest
import torch
from minari.data_collector import EpisodeBuffer
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize
from toy_envs import Order, Point, Points

from curvrl.agents import TRPO
from curvrl.agents.algorithms import OffPolicyLearner
from curvrl.agents.imitation import sources
from curvrl.envs import make_vec_env

BOTH_LEARNERS = pytest.mark.parametrize("gradient", ["score", "pathwise"])
SMALL = {"actor_layers": (32,), "critic_layers": (32, 32), "batch_size": 64, "seed": 0}


class Homing:
    """The optimal controller for `Point`."""

    def __init__(self, low=-1, high=1):
        self.middle = (low + high) / 2
        self.half = (high - low) / 2

    def predict(self, observation, deterministic=True):
        return self.middle + self.half * np.clip(-2 * observation, -1, 1), None


def demonstrations(count=400, low=-1, high=1):
    """Returns `Homing`'s actions for observations at four scales of distance from the origin."""
    obs = np.random.default_rng(0).uniform(-1, 1, (count, 2)) * np.tile([1, 0.5, 0.1, 0.02], count // 4)[:, None]
    return {"observations": obs, "actions": Homing(low, high).predict(obs)[0]}


def mean_return(policy, low=-1, high=1):
    return evaluate_policy(policy, make_vec_env(lambda: Point(low, high), 8, 5, workers=1), 32)[0]


@functools.cache
def optimal_return():
    class Batched(Homing):
        def predict(self, observation, **_):
            return super().predict(observation)

    return mean_return(Batched())


@BOTH_LEARNERS
def test_a_file_is_cloned_in_the_environments_units(gradient, tmp_path):
    demos = demonstrations(low=10, high=30)
    np.savez(tmp_path / "shown.npz", **demos)
    agent = TRPO("MlpPolicy", Point(10, 30), gradient=gradient, **SMALL).imitate(tmp_path / "shown.npz")
    assert mean_return(agent, 10, 30) > 0.97 * optimal_return()
    obs, actions = (torch.tensor(array[2::4], dtype=torch.float32) for array in demos.values())
    likelihoods = [agent.policy.evaluate_actions(obs, actions + shift)[1].mean() for shift in (-2, 0, 2)]
    assert likelihoods[0] < likelihoods[1] > likelihoods[2]


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_a_minari_data_set_is_read_by_its_name_with_each_action_beside_its_observation(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = Point()
    obs = np.float32(demonstrations(12)["observations"]).reshape(3, 4, 2)
    steps = {"rewards": [1.0, 2.0, 3.0], "terminations": [False, False, True], "truncations": [False] * 3}
    episodes = [
        EpisodeBuffer(observations=episode_obs, actions=-episode_obs[:-1], infos={}, **steps) for episode_obs in obs
    ]
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers("point/shown-v0", episodes, **spaces)
    agent = TRPO("MlpPolicy", env)
    demos = sources.opened("point/shown-v0", agent)
    np.testing.assert_array_equal([demos.observations, -demos.actions], [obs[:, :-1].reshape(9, 2)] * 2)
    assert demos.rewards.tolist() == [1, 2, 3] * 3 and demos.terminations.nonzero()[0].tolist() == [2, 5, 8]
    with pytest.raises(ValueError, match="minari download"):
        agent.imitate("point/other-v0")


@BOTH_LEARNERS
@pytest.mark.slow
def test_a_controller_is_cloned_and_fine_tuning_keeps_its_return(gradient):
    agent = TRPO(
        "MlpPolicy", make_vec_env(Points, 16, workers=1), gradient=gradient, n_steps=16, planned_steps=3072, **SMALL
    )
    scores = [mean_return(agent.imitate(Homing(), 1500))]
    scores += [mean_return(agent.learn(512, reset_num_timesteps=False)) for _ in range(6)]
    assert scores[0] > 0.97 * optimal_return() and min(scores) > 0.9 * scores[0] and not agent.trainer.is_waiting


@pytest.mark.parametrize(("fading_steps", "is_kept"), [(20_000, True), (1000, False)])
def test_an_untrained_critic_degrades_a_clone_only_as_the_cloning_regulariser_fades(fading_steps, is_kept):
    class Learner(OffPolicyLearner):
        constants = dataclasses.replace(OffPolicyLearner.constants, cloning_steps=fading_steps)

    env = make_vec_env(Points, 16, 0, workers=1)
    agent = TRPO("MlpPolicy", env, n_critic_updates=0, learner_class=Learner, **SMALL)
    clone_return = mean_return(agent.imitate(Homing(), 1500))
    share = mean_return(agent.learn(8192)) / clone_return
    assert share > 0.9 if is_kept else share < 0.3


def test_a_new_actor_is_not_held_when_only_the_critic_is_inherited():
    agent = TRPO("MlpPolicy", Point(), n_steps=16, **SMALL)
    agent.policy.critic.load_state_dict(TRPO("MlpPolicy", Point(), **SMALL | {"seed": 1}).policy.critic.state_dict())
    trainer = agent.learn(16).trainer
    assert not (trainer.scheduler.is_inherited or trainer.learner.cloning.is_active)
    assert trainer.policy.normaliser.count == 16


@pytest.mark.slow
def test_a_short_run_frees_the_clone_of_a_random_log():
    rng = np.random.default_rng(0)
    log = {"observations": rng.uniform(-1, 1, (400, 2)), "actions": rng.uniform(-1, 1, (400, 2))}
    agent = TRPO("MlpPolicy", make_vec_env(Points, 16, 0, workers=1), **SMALL).imitate(log)
    assert mean_return(agent.learn(4096)) > 0.8 * optimal_return()


@pytest.mark.parametrize("settings", [{}, {"gradient": "score"}, {"gradient": "score", "memory": 4}])
@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
def test_a_clone_keeps_its_actions_as_the_observation_statistics_drift(settings, wrap, monkeypatch):
    monkeypatch.setattr("curvrl.agents.imitation.cloning._MOST_CHECKS", 1)  # any actions will do
    env = wrap(make_vec_env(Points, 16, 0, workers=1))
    agent = TRPO("MlpPolicy", env, n_steps=16, target_kl=lambda _: 0, **SMALL, **settings)
    obs = np.random.default_rng(0).uniform(0.2, 0.9, (500, 2))
    ends = np.ones(500, bool)
    agent.imitate({"observations": obs, "actions": -obs, "terminations": ends, "truncations": ~ends}).learn(1)

    def actions():
        return agent.predict(agent.trainer.policy.wrapped_obs(obs), deterministic=True)[0]

    before = actions()
    mean = agent.trainer.policy.statistics()[0]
    agent.learn(2048, reset_num_timesteps=False)
    assert (agent.trainer.policy.statistics()[0] < mean - 0.1).all()
    np.testing.assert_allclose(actions(), before, atol=1e-4)


def test_mixed_actions_are_cloned_from_nested_arrays():
    rng = np.random.default_rng(0)
    cues = rng.integers(3, size=300)
    levels = rng.random(300)
    demos = {"observations/market/0": cues, "observations/market/1": levels}
    demos |= {"actions/supplier": cues + 1, "actions/quantity": 2 + 6 * levels}
    env = make_vec_env(Order, 4, 0, workers=1)
    assert evaluate_policy(TRPO("MlpPolicy", env, **SMALL).imitate(demos), env, 100)[0] > 0.95


def test_sb3s_sac_is_cloned_and_demonstrations_with_rewards_enter_the_replay_buffer(curvrl, tmp_path):
    teacher = SAC("MlpPolicy", Point(), buffer_size=1, seed=0, policy_kwargs={"net_arch": [4]})
    obs = np.float32([0.3, 0.1])
    teacher.save(tmp_path / "sac")
    TRPO("MlpPolicy", Point(), **SMALL).imitate(tmp_path / "sac.zip", 400).save(tmp_path / "clone")
    expected = teacher.predict(obs, deterministic=True)[0]
    np.testing.assert_allclose(TRPO.load(tmp_path / "clone").predict(obs, deterministic=True)[0], expected, atol=0.05)

    np.savez("shown.npz", **demonstrations(40), rewards=np.full(40, 7), terminations=np.arange(40) % 4 == 3)
    flags = "--gradient pathwise --actor-layers 4 --n-envs 1 --n-steps 4 --steps 4 --eval-episodes 0"
    curvrl(f"train --env toy_envs:Point {flags} --imitate shown.npz --out run")
    buffer = TRPO.load(tmp_path / "run").trainer.buffer
    assert np.count_nonzero(buffer.read("rewards", np.arange(buffer.total)) == 7) == 40


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("observations", lambda array: array[:, :1], r"'observations' has the shape \(400, 1\)"),
        (
            "observations",
            lambda array: np.where(np.arange(400)[:, None] == 7, np.nan, array),
            "Row 7 of .*'observations'",
        ),
        ("actions", lambda array: np.where(np.arange(400)[:, None] == 9, 50, array), "Row 9 of .*'actions' holds 50"),
    ],
)
def test_bad_demonstrations_are_named_by_array_and_row(name, change, message):
    demos = demonstrations()
    with pytest.raises(ValueError, match=message):
        TRPO("MlpPolicy", Point()).imitate(demos | {name: change(demos[name])})
