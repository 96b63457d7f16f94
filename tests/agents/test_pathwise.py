"""The gradient through Q, against closed forms and dense matrices."""

import math
import shutil

import numpy as np
import pytest
import torch
from driving import PATHS, collect
from stable_baselines3.common.evaluation import evaluate_policy
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close
from toy_envs import Clock, Echo, Point
from toy_providers import NAMES

from curvrl.agents import NPG, TRPO, twin_q
from curvrl.agents.fisher import linearise
from curvrl.agents.networks import copy_actor
from curvrl.agents.objective import Bonus, Terms
from curvrl.agents.replay import Replay
from curvrl.envs import make_vec_env

SMALL = {"gradient": "pathwise", "actor_layers": (16,), "critic_layers": (32, 32), "batch_size": 64, "seed": 0}


def test_the_fisher_matrix_of_the_squashed_policy_is_the_hessian_of_its_kl():
    shape = {"net_arch": [3], "ortho_init": False}
    agent = TRPO("MlpPolicy", Point(0, 10), gradient="pathwise", policy_kwargs=shape)
    observations = torch.randn(9, 2)
    linearised = linearise(agent.acting, observations)
    new = agent.policy.get_distribution(observations).distribution
    kl = kl_divergence(Normal(new.loc.detach(), new.scale.detach()), new).sum(1).mean()  # squashing changes no KL
    parameters = linearised.layout.parameters
    slope = torch.cat([part.flatten() for part in torch.autograd.grad(kl, parameters, create_graph=True)])
    dense = torch.stack(
        [linearised.layout.join(torch.autograd.grad(own, parameters, retain_graph=True)) for own in slope]
    )
    vector = torch.randn(len(slope))
    assert_close(linearised.fisher(vector), dense @ vector, atol=1e-4, rtol=1e-4)


class Linear(Clock):
    """`x' = 0.8x + u`, at a cost of `x² + u²`."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1)
        return self.x.astype(np.float32), {}

    def step(self, action):
        cost, self.x, self.age = self.x[0] ** 2 + action[0] ** 2, 0.8 * self.x + action, self.age + 1
        return self.x.astype(np.float32), -cost, False, self.age == 3, {}


def test_on_a_linear_system_the_gradient_is_that_of_the_closed_form():
    settings = {**SMALL, "actor_layers": (), "log_std_init": -1.5, "normalize": False, "gamma": 0.5, "batch_size": 256}
    env = make_vec_env(Linear, 16, 0, workers=1)
    agent = TRPO(
        "MlpPolicy", env, target_kl=lambda _: 0, n_critic_updates=5, learning_rate=lambda left: 0.01 * left, **settings
    )
    agent.policy.action_net.weight.data[:] = 0
    critic = agent._critic
    critic._entropy_weight = 0
    agent.learn(128 * 40)
    random = np.random.default_rng(0)
    objective = critic.objective(agent.acting, None, Terms(agent.recipe, Bonus(), random))
    gain = dict(zip(objective.actor.layout.names, objective.actor.layout.split(objective.gradient), strict=True))

    # With u near 0, V = -px² with p = 1 / (1 - 0.64γ), so dQ/du = -1.6γpx and the gain's gradient is that times x.
    states = critic.replay.sample(512, np.random.default_rng(0)).observations
    through_tanh = (1 - torch.tanh(math.exp(-1.5) * torch.randn(100_000)) ** 2).mean().item()
    expected = -1.6 * 0.5 / (1 - 0.64 * 0.5) * np.mean(states**2) * through_tanh * critic._reward_scale
    assert gain["action_net.weight"][0, 0].item() == pytest.approx(expected, rel=0.15)


@PATHS
@pytest.mark.parametrize("ending", ["truncated", "terminated"])
def test_across_several_steps_only_a_time_limit_is_bootstrapped(ending, callback):
    agent = TRPO("MlpPolicy", make_vec_env(Clock, 2, workers=1, env_kwargs={"ending": ending}), n_steps=6, **SMALL)
    collect(agent, callback())
    replay = Replay(1, 1, size=20)
    for _ in range(3):  # the ring wraps around
        replay.add(agent._experience.kept[-1][0], 0.5, 3)
    batch = replay.sample(500, np.random.default_rng(0))
    found = {
        (*seen, reward, discount, later[0] * (discount > 0))
        for seen, _, reward, discount, later in zip(*batch, strict=True)
    }
    cut = ending == "truncated"
    at_the_end = {(1, 1.75, 0.125 * cut, 4 * cut), (2, 1.5, 0.25 * cut, 4 * cut), (3, 1, 0.5 * cut, 4 * cut)}
    assert found == {(0, 1.75, 0.125, 3), *at_the_end, (0, 1.5, 0.25, 2), (1, 1, 0.5, 2)}


def test_the_workers_copy_has_the_policys_mean_and_noise():
    agent = TRPO("MlpPolicy", Point(0, 10), **SMALL)
    torch.nn.init.normal_(agent.policy.action_net.weight)
    observations, noise = np.random.default_rng(0).normal(size=(2, 7, 2)).astype(np.float32)
    normal = agent.policy.get_distribution(torch.tensor(observations)).distribution
    expected = 5 + 5 * torch.tanh(normal.loc + normal.scale * torch.tensor(noise)).detach()
    np.testing.assert_allclose(copy_actor(agent.acting).act(observations, noise)[1], expected, atol=1e-4)


@pytest.mark.parametrize(("algorithm", "provider"), [(NPG, "adacurv-adam"), *((TRPO, name) for name in NAMES)])
def test_every_provider_swings_the_pendulum_up_with_it(algorithm, provider):
    env = make_vec_env("Pendulum-v1", 8, 0, workers=1)
    settings = SMALL | {"actor_layers": (32, 32), "critic_layers": (48, 48), "batch_size": 96, "n_critic_updates": 2}
    agent = algorithm("MlpPolicy", env, provider=provider, n_steps=6, gamma=0.95, learning_rate=0.01, **settings)
    assert evaluate_policy(agent.learn(4500), env, 8)[0] > -500  # hanging gives -1,200


@pytest.mark.parametrize(
    ("ending", "given", "gamma", "span"),
    [
        ("truncated", {}, 1 - math.sqrt(0.03 * 0.02), 1),  # halfway from 0.97 to 0.98
        ("terminated", {}, 0.99, 3),
        ("terminated", {"gamma": 0.5}, 0.5, 3),
    ],
)
def test_terminations_make_the_critic_look_further_ahead(ending, given, gamma, span):
    env = make_vec_env(Clock, 2, workers=1, env_kwargs={"ending": ending})
    agent = TRPO("MlpPolicy", env, n_steps=4, planned_steps=16, **SMALL, **given).learn(8)
    agent.load_state_dict(agent.state_dict())  # which empties the replay
    agent.learn(8, reset_num_timesteps=False)
    assert agent.logger.name_to_value["train/gamma"] == pytest.approx(gamma)
    batch = agent.replay.sample(100, np.random.default_rng(0))
    assert batch.rewards.max() == pytest.approx(sum(gamma**step for step in range(span)))


@pytest.mark.parametrize(("rows", "share"), [(1000, 0.25), (400_000, 0.5)])
def test_a_long_replay_favours_its_newest_quarter(rows, share):
    replay = Replay(1, 1, size=rows)
    replay._append(np.column_stack([np.arange(rows), np.zeros((rows, 3)), np.ones(rows)]))
    drawn = replay.sample(20_000, np.random.default_rng(0)).observations
    assert np.mean(drawn >= 0.75 * rows) == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize(("is_fast", "tolerance"), [(False, 1e-5), (True, 0.03)])
def test_in_either_precision_the_critics_are_two_separate_networks(is_fast, tolerance, monkeypatch):
    monkeypatch.setattr(twin_q, "has_fast_bfloat16", lambda _: is_fast)
    q, inputs = twin_q.TwinQ(5, (16,), torch.nn.ReLU), torch.randn(7, 5)
    for own, values in enumerate(q(inputs[:, :3], inputs[:, 3:])):
        hidden = torch.nn.LayerNorm(16)(inputs @ q.weights[0][own] + q.biases[0][own]).relu()
        assert_close(values, (hidden @ q.weights[1][own] + q.biases[1][own])[:, 0], atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("env", "settings"), [(Echo("discrete"), {}), (Echo("box", "image"), {}), (Point(), {"use_sde": True})]
)
def test_what_it_cannot_do_is_refused_with_the_other_gradients_name(env, settings):
    with pytest.raises(ValueError, match="score"):
        TRPO("MlpPolicy", env, gradient="pathwise", **settings)


def test_the_replay_has_a_bound_in_bytes():
    assert Replay(10_000, 20, size=10**9)._rows.nbytes <= 2e9


def test_a_run_resumes_with_its_critic_and_replay_whatever_came_after_its_checkpoint(curvrl, tmp_path):
    flags = (
        "--gradient pathwise --critic-layers 8 --n-envs 2 --n-steps 8 --workers 1 --eval-episodes 0 --replay-size 1000"
    )
    curvrl(f"train --env toy_envs:Point {flags} --steps 400 --out run")
    before = TRPO.load(tmp_path / "run")
    shutil.copy(tmp_path / "run/latest.ckpt", tmp_path)
    curvrl("train --resume run --steps 480")
    shutil.copy(tmp_path / "latest.ckpt", tmp_path / "run")
    curvrl("train --resume run --steps 416")
    after = TRPO.load(tmp_path / "run")
    old, new = before._critic.replay, after._critic.replay
    assert (len(old), len(new)) == (25 * 20, 26 * 20)  # 16 samples, and for each world a last and a final observation
    np.testing.assert_array_equal(new._rows[: len(old)], old._rows[: len(old)])
    steps = [own.state_dict()["critic"]["optimizer"]["state"][0]["step"] for own in (before, after)]
    assert steps[0] > 0 and steps[1] == steps[0] + 6 * 4

    after.save(tmp_path / "model")
    assert_close(TRPO.load(tmp_path / "model").state_dict()["critic"]["q"], after.state_dict()["critic"]["q"])
    curvrl("train --env toy_envs:Point --init-from run --n-steps 2 --steps 1 --workers 1 --eval-episodes 0 --out next")
    assert_close(TRPO.load(tmp_path / "next").state_dict()["critic"]["q"], after.state_dict()["critic"]["q"])
