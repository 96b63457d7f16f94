"""Users' environments: their units, action masks, vector environments and mistakes."""

import itertools
import json
import warnings

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch
from driving import PATHS, collect, estimate
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from sb3_contrib.common.maskable.distributions import make_masked_proba_distribution
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecMonitor
from torch.testing import assert_close
from toy_envs import Cards, Clock, Echo, Point
from toy_providers import Spy

from curvrl.agents import TRPO
from curvrl.common.events import read_scalars
from curvrl.envs import make_vec_env


def test_any_range_of_actions_learns_the_same():
    returns = []
    for low, high in [(-1, 1), (-0.01, 0.01), (-100, 100), (0, 100)]:
        env = make_vec_env(Point, 8, 0, workers=1, env_kwargs={"low": low, "high": high})
        agent = TRPO("MlpPolicy", env, gradient="score", n_steps=32, n_critic_updates=3, target_kl=0.05, seed=0)
        agent.learn(5000)
        returns.append(evaluate_policy(agent, env, 16)[0])
    assert returns[0] > 6.5 and returns == pytest.approx([returns[0]] * 4, rel=0.05)  # standing still gives 2


@pytest.mark.filterwarnings("ignore:The observation never changes")
@pytest.mark.parametrize(("low", "high"), [(0, 100), (-1, 1)])
def test_the_best_action_is_found_in_any_range(low, high):
    class Dial(Clock):
        action_space = spaces.Box(low, high, (1,))

        def step(self, action):
            return np.zeros(1, np.float32), -abs((action[0] - low) / (high - low) - 0.75) * 2, True, False, {}

    env = make_vec_env(Dial, 16, 0, workers=1)
    agent = TRPO("MlpPolicy", env, gradient="score", n_critic_updates=1, seed=0).learn(40_000)
    assert evaluate_policy(agent, agent.get_env(), 16)[0] > -0.1


@pytest.mark.parametrize("ours", [True, False], ids=["our vector environment", "sb3's"])
@pytest.mark.parametrize("options", [{}, {"vector": True}, {"hands": 2}, {"hands": 2, "vector": True}], ids=str)
def test_masked_discrete_actions_with_a_nonzero_start_are_learned_and_never_illegal(options, ours):
    if ours:
        env = make_vec_env(Cards, 8, 0, workers=1, env_kwargs=options)
    else:
        env = DummyVecEnv([lambda: Cards(**options)] * 8)
    agent = TRPO("MlpPolicy", env, gradient="score", n_steps=16, n_critic_updates=1, target_kl=0.05, seed=0).learn(1000)
    assert agent.collection.is_whole
    assert evaluate_masked(agent, env, 64, warn=False)[0] == 1
    assert np.ravel(agent.policy.predict(env.reset()[0], deterministic=True)[0]).min() == 8


@pytest.mark.parametrize("hands", [1, 2])
def test_the_gradient_fisher_matrix_and_kl_are_those_of_the_masked_distribution(hands):
    env = make_vec_env(Cards, 4, 0, workers=1, env_kwargs={"hands": hands, "vector": True})
    policy_kwargs = {"net_arch": [3], "ortho_init": False}
    agent = TRPO(
        "MlpPolicy",
        env,
        n_steps=8,
        provider=Spy(),
        preset="plain",
        normalize_advantage=False,
        policy_kwargs=policy_kwargs,
    )
    buffer = collect(agent)
    masks = agent.trainer.buffer.read("masks", agent.trainer.buffer.recent[-1].ravel())
    network = torch.nn.Sequential(agent.policy.mlp_extractor.policy_net, agent.policy.action_net)
    inputs = torch.tensor(buffer.observations).flatten(0, 1)
    start = torch.nn.utils.parameters_to_vector(network.parameters())

    def distribution(flat):
        named = dict(network.named_parameters())
        values = flat.split([parameter.numel() for parameter in named.values()])
        parameters = {name: value.view_as(named[name]) for name, value in zip(named, values, strict=True)}
        logits = torch.func.functional_call(network, parameters, inputs)
        masked = make_masked_proba_distribution(spaces.MultiDiscrete([4] * hands)).proba_distribution(logits)
        masked.apply_masking(masks)
        return masked

    def kl(flat):
        pairs = zip(distribution(start.detach()).distributions, distribution(flat).distributions, strict=True)
        return sum((old.probs * (old.logits - new.logits)).sum(1).mean() for old, new in pairs)

    log_probs = distribution(start).log_prob(torch.tensor(buffer.actions).flatten(0, 1))
    (gradient,) = torch.autograd.grad((log_probs * torch.tensor(buffer.advantages).flatten()).mean(), start)
    hessian = torch.autograd.functional.hessian(kl, start.detach())
    vector = torch.randn(len(start))
    agent.train()
    assert_close(agent.provider.gradient, gradient)
    assert_close(agent.provider.curvature.at(start.detach())(vector), hessian @ vector)
    moved = torch.nn.utils.parameters_to_vector(network.parameters())
    assert agent.logger.name_to_value["train/kl_divergence_loss"] == pytest.approx(kl(moved).item(), rel=1e-3)


def test_invalid_masks_are_refused_with_the_reason():
    agent = TRPO("MlpPolicy", Cards())
    for masks, message in (([True] * 3, "4 entries"), ([False] * 4, "no action")):
        with pytest.raises(ValueError, match=message):
            agent.predict(0, action_masks=masks)
    assert agent.predict(-1, action_masks=[False, True, False, False])[0] == 6


class NoSingleResets(gym.vector.VectorWrapper):
    """Hides the inner vector env, like a simulator that can reset an environment only within its next step."""

    @property
    def unwrapped(self):
        return self


@PATHS
@pytest.mark.parametrize("mode", [*AutoresetMode, "only within a step"], ids=str)
def test_reset_steps_are_not_learned_from_and_truncation_bootstraps_from_the_last_observation(mode, callback):
    if mode in list(AutoresetMode):
        env = gym.vector.SyncVectorEnv([Clock] * 2, autoreset_mode=mode)
    else:
        env = NoSingleResets(gym.vector.SyncVectorEnv([Clock] * 2, autoreset_mode="NextStep"))
    agent = TRPO("MlpPolicy", env, gradient="score", n_steps=10, gamma=0.9, gae_lambda=0, normalize=False)
    collect(agent, callback())
    estimates, runs = estimate(agent)
    obs = torch.tensor(agent.trainer.buffer.read("observations", runs.rows[runs.is_transition]))
    assert set(obs.flatten().tolist()) == {0, 1, 2, 3}
    returns = torch.tensor((estimates.advantages + estimates.values)[runs.is_transition])
    assert_close(returns, 1 + 0.9 * agent.policy.predict_values(obs + 1).flatten())


def test_a_maskable_policy_class_is_refused_with_a_pointer_to_action_masks():
    with pytest.raises(ValueError, match="action_masks"):
        TRPO(sb3_contrib.ppo_mask.MlpPolicy, Cards())


def altered_point(space=None, observation=lambda obs: obs, reward=lambda reward: reward):
    """Returns a `Point` with another observation space, and with functions applied to observations and rewards."""
    env = gym.wrappers.TransformObservation(Point(), observation, space or Point.observation_space)
    return gym.wrappers.TransformReward(env, reward)


@pytest.mark.parametrize("make", [lambda env: env(), make_vec_env], ids=["the environment itself", "make_vec_env"])
def test_an_environments_mistakes_are_tolerated_or_named_in_the_error(make):
    def learn(*changes, policy="MlpPolicy", **named_changes):
        return TRPO(policy, make(lambda: altered_point(*changes, **named_changes)), n_steps=8).learn(16)

    with pytest.raises(ValueError, match=r"shape \(5,\), but its space has shape \(2,\)"):
        learn(observation=lambda _: np.zeros(5, np.float32))
    assert len(learn(reward=lambda reward: np.array([reward]) if reward > 0.3 else reward).ep_info_buffer) == 2
    assert learn(spaces.Box(-9, 9, ()), lambda obs: obs[0]).predict(np.float32(1))[0].shape == (2,)
    dotted = learn(spaces.Dict({"arm.angle": Point.observation_space}), lambda obs: {"arm.angle": obs})
    assert dotted.predict({"arm.angle": np.zeros(2)})[0].shape == (2,)


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: Echo(), {"log_std_init": 3}, "are clipped"),
        (lambda: altered_point(observation=np.zeros_like), {}, "never changes"),
        (lambda: altered_point(observation=lambda obs: obs + 20), {}, "does not fit its space"),
        (lambda: altered_point(reward=lambda _: 0), {}, "Every reward"),
        (lambda: gym.make("MountainCar-v0"), {}, "Every reward"),
        (lambda: gym.make("Pendulum-v1").unwrapped, {}, "No episode has ended"),
        (lambda: gym.make("CartPole-v1"), {}, None),
        (lambda: gym.make("Pendulum-v1"), {}, None),
    ],
)
def test_a_run_that_cannot_learn_warns_once_with_the_reason(make, settings, message, monkeypatch):
    monkeypatch.setattr("curvrl.agents.diagnosis._PATIENCE", 1000)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        TRPO("MlpPolicy", make(), gradient="score", n_steps=500, n_critic_updates=0, seed=0, **settings).learn(1500)
    texts = [str(warning.message) for warning in caught]
    expected_count = 1 if message else 0
    assert len(texts) == expected_count and all(message in text for text in texts), texts


def test_the_entropy_and_the_share_of_clipped_actions_are_logged(curvrl, tmp_path):
    curvrl(
        "train --env toy_envs:Point --gradient score --log-std-init 0 --steps 1 --workers 1 --eval-episodes 0 --out run"
    )
    ((_, _, values),) = read_scalars(tmp_path / "run", "train/entropy", "rollout/clipped_actions")
    assert values["train/entropy"] == pytest.approx(2 * torch.distributions.Normal(0, 1).entropy().item())
    assert values["rollout/clipped_actions"] == pytest.approx(0.317, abs=0.02)  # beyond one standard deviation


def test_a_runs_wrappers_frame_stack_and_metrics_are_restored_to_evaluate_and_resume(curvrl, tmp_path):
    (tmp_path / "pointer.py").write_text("from toy_envs import Clock, Point\ndef make(): return Point()")
    (tmp_path / "a.yaml").write_text("wrappers: [{gymnasium.wrappers:RescaleAction: {min_action: 3, max_action: 4}}]")
    flags = "--frame-stack 3 --log-info distance --n-envs 2 --n-steps 8 --workers 1"
    curvrl(f"train --env ./pointer.py:make --config a.yaml {flags} --steps 16 --out run")
    curvrl("train --resume run --steps 32")
    assert TRPO.load(tmp_path / "run").predict(np.zeros(6))[0] in spaces.Box(3, 4, (2,))
    logged = [values for _, _, values in read_scalars(tmp_path / "run", "info/distance", "rollout/ep_rew_mean")]
    assert [8 * (1 - record["info/distance"]) for record in logged] == pytest.approx(
        [record["rollout/ep_rew_mean"] for record in logged], abs=1e-4
    )
    assert len(logged) == 2 and json.loads(curvrl("evaluate run --json"))["episodes"] == 10
    with pytest.warns(UserWarning, match="No info held distanse"):
        curvrl("train --env pointer:make --log-info distanse --n-steps 8 --steps 1 --workers 1")


def test_the_command_evaluates_under_masks(curvrl):
    assert "1.0 ± 0.0" in curvrl("train --env toy_envs:Cards --n-steps 16 --target-kl 0.05 --steps 1500 --workers 1")


def test_minigrids_refusal_names_a_wrapper_that_works(curvrl):
    command = (
        "train --env minigrid:MiniGrid-Empty-5x5-v0 --n-envs 2 --n-steps 8 --steps 1 --workers 1 --eval-episodes 1"
    )
    wrapper = curvrl(command, status=2).split()[-1].rstrip(".")
    assert "Return over" in curvrl(f"{command} --wrappers {wrapper}")


@pytest.mark.parametrize(
    ("reward_at", "advice"),
    [
        (lambda share: 0.0, "Check that the actions change the reward"),
        (lambda share: -share, "Check that the actions change the reward"),
        (lambda share: 0.0 if share < 0.3 else 3 * (share - 1.1), "start a longer run"),
    ],
    ids=["flat", "falling", "recovering"],
)
def test_a_longer_run_is_advised_only_while_the_returns_rise(reward_at, advice, monkeypatch):
    monkeypatch.setattr("curvrl.agents.diagnosis._PATIENCE", 1000)
    steps = itertools.count()
    env = altered_point(reward=lambda _: reward_at((step := next(steps)) / 1000) + 0.01 * (step // 8 % 2))
    with pytest.warns(UserWarning, match=f"has not learned.*{advice}") as caught:
        TRPO("MlpPolicy", env, gradient="score", n_steps=250, n_critic_updates=0, seed=0).learn(1000)
    assert ("longer" in str(caught[-1].message)) == ("longer" in advice)


@pytest.mark.filterwarnings("ignore:The `render_mode` attribute")
@pytest.mark.parametrize("failure", [AttributeError, NotImplementedError, None])
def test_a_vec_env_that_can_only_reset_and_step_is_learned(failure, tmp_path):
    class Bare(VecEnvWrapper):
        """As SuperSuit's, or one whose author left the other methods unwritten."""

        has_attr = VecEnv.has_attr

        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            return self.venv.step_wait()

        def get_attr(self, attr_name, indices=None):
            if attr_name == "render_mode":
                return [None] * self.num_envs
            if failure:
                raise failure

        def seed(self, seed=None):
            raise failure or NotImplementedError

    def make():
        return VecMonitor(Bare(make_vec_env(lambda: Echo("discrete"), 8, 0, workers=1)))

    with pytest.warns(UserWarning, match="takes no seed"):
        agent = TRPO("MlpPolicy", make(), gradient="score", n_steps=16, target_kl=0.2, seed=0).learn(1000)
        agent.save(tmp_path / "model")
        loaded = TRPO.load(tmp_path / "model", make()).learn(128)
    assert evaluate_policy(loaded, loaded.get_env(), 40)[0] == 0
