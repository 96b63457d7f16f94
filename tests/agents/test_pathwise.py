"""The gradient through Q, against closed forms and dense matrices."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from driving import PATHS, collect, linearised
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation
from stable_baselines3.common.evaluation import evaluate_policy
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close
from toy_envs import Cards, Clock, Echo, Point
from toy_providers import NAMES

from curvrl.agents import NPG, TRPO
from curvrl.agents.buffers import samplers
from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.natural_step.objective import Likelihood, Objective
from curvrl.envs import make_vec_env

SMALL = {"gradient": "pathwise", "actor_layers": (16,), "critic_layers": (32, 32), "batch_size": 64, "seed": 0}


def test_the_fisher_matrix_of_the_squashed_policy_is_the_hessian_of_its_kl():
    shape = {"net_arch": [3], "ortho_init": False}
    agent = TRPO("MlpPolicy", Point(0, 10), gradient="pathwise", policy_kwargs=shape)
    observations = torch.randn(9, 2)
    done = linearised(agent.trainer.policy, observations)
    new = agent.policy.get_distribution(observations).distribution
    kl = kl_divergence(Normal(new.loc.detach(), new.scale.detach()), new).sum(1).mean()  # squashing changes no KL
    parameters = done.layout.parameters
    slope = torch.cat([part.flatten() for part in torch.autograd.grad(kl, parameters, create_graph=True)])
    dense = torch.stack([done.layout.join(torch.autograd.grad(own, parameters, retain_graph=True)) for own in slope])
    vector = torch.randn(len(slope))
    assert_close(done.fisher(vector), dense @ vector, atol=1e-4, rtol=1e-4)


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
    settings |= {"target_kl": lambda _: 0, "learning_rate": lambda left: 0.01 * left, "gae_lambda": 0}
    agent = TRPO("MlpPolicy", make_vec_env(Linear, 16, 0, workers=1), n_critic_updates=32, **settings)
    agent.policy.action_net.weight.data[:] = 0
    trainer = agent.learn(256 * 24).trainer
    trainer.critic.load_state_dict(trainer.critic.state_dict() | {"entropy_weight": 0})
    agent.batch_size = 4096
    objective = trainer.critic.objective(trainer.policy, trainer.buffer, trainer.schedule(), np.random.default_rng(0))
    gain = dict(zip(objective.actor.layout.names, objective.actor.layout.split(objective.gradient), strict=True))

    # With u near 0, V = -px² with p = 1 / (1 - 0.64γ), so dQ/du = -1.6γpx and the gain's gradient is that times x.
    states = trainer.buffer.read("observations", samplers.steps(trainer.buffer, 4096, np.random.default_rng(0)))
    through_tanh = (1 - torch.tanh(math.exp(-1.5) * torch.randn(100_000)) ** 2).mean().item()
    expected = -1.6 * 0.5 / (1 - 0.64 * 0.5) * np.mean(states**2) * through_tanh
    assert gain["action_net.weight"][0, 0].item() == pytest.approx(expected, rel=0.15)


@PATHS
@pytest.mark.parametrize("ending", ["truncated", "terminated"])
def test_windows_stay_in_their_episodes_and_only_a_time_limit_is_bootstrapped(ending, callback):
    agent = TRPO("MlpPolicy", make_vec_env(Clock, 2, workers=1, env_kwargs={"ending": ending}), n_steps=6, **SMALL)
    agent.stagger, agent.trainer.buffer = False, (memory := ReplayBuffer(20))
    for _ in range(4):  # the ring wraps around
        collect(agent, callback())
    runs = samplers.windows(memory, 500, 3, np.random.default_rng(0))
    ages, later = (memory.read("observations", own)[..., 0][runs.is_step] for own in runs)
    assert memory.first > 0 and set(ages) == {0, 1, 2, 3} and (later == ages + 1).all()
    assert (memory.read("terminated", runs.rows)[runs.is_step] == ((ages == 3) & (ending == "terminated"))).all()


def test_windows_are_no_longer_than_most_episodes():
    agent = TRPO("MlpPolicy", make_vec_env(Echo, 8, workers=1), n_steps=8, **SMALL).learn(64)
    runs = samplers.windows(agent.trainer.buffer, 500, 24, np.random.default_rng(0))
    assert runs.is_step.all() and 500 <= runs.rows.size < 700


def test_q_is_the_discounted_sum_up_to_a_termination():
    env = make_vec_env(Clock, 8, workers=1, env_kwargs={"ending": "terminated"})
    agent = TRPO("MlpPolicy", env, gamma=0.5, learning_rate=0.01, **SMALL).learn(2500)
    values = agent.policy.predict_values(torch.arange(4.0)[:, None]).flatten().tolist()
    assert values == pytest.approx([1.875, 1.75, 1.5, 1], abs=0.05)


@pytest.mark.parametrize(
    ("ending", "real"), [("terminated", (1.875 + 1.75 + 1.5 + 1) / 4), ("truncated", (2.5 + 3 + 4 + 6) / 4)]
)
def test_q_is_logged_beside_the_returns_that_followed_also_in_short_episodes(ending, real):
    env = make_vec_env(Clock, 8, workers=1, env_kwargs={"ending": ending})
    trainer = TRPO("MlpPolicy", env, gamma=0.5, stagger=False, **SMALL).learn(1280).trainer
    for layer in trainer.critic.last_layers(trainer.policy):
        layer.weight.data[:], layer.bias.data[:] = 0, 10
    trainer.critic.review(trainer.policy, trainer.buffer, trainer.schedule())
    assert [trainer.critic.stats[tag] for tag in ("train/q", "train/q_real")] == pytest.approx([10, real], rel=0.03)


@pytest.mark.parametrize(
    ("ending", "count", "is_wary"), [("truncated", None, False), ("terminated", None, True), ("truncated", 2, True)]
)
def test_a_second_critic_sets_in_once_there_is_something_to_lose(ending, count, is_wary):
    env = make_vec_env(Clock, 8, workers=1, env_kwargs={"ending": ending})
    agent = TRPO("MlpPolicy", env, n_critics=count, **SMALL).learn(1280)
    first, second = (q[0].weight for q in agent.policy.q)
    assert torch.equal(first, second) != is_wary

    trainer, agent.gamma, agent.gae_lambda = agent.trainer, 0.5, 0
    agent.policy.q_target[1][-1].bias.data -= 1000
    targets = trainer.critic._examples(
        trainer.policy, trainer.buffer, 64, 1, trainer.schedule(), np.random.default_rng(0)
    )
    assert (targets[1].min() < -400) == is_wary


def test_the_workers_copy_has_the_policys_mean_and_noise():
    agent = TRPO("MlpPolicy", Point(0, 10), **SMALL)
    torch.nn.init.normal_(agent.policy.action_net.weight)
    observations, noise = np.random.default_rng(0).normal(size=(2, 7, 2)).astype(np.float32)
    normal = agent.policy.get_distribution(torch.tensor(observations)).distribution
    expected = 5 + 5 * torch.tanh(normal.loc + normal.scale * torch.tensor(noise)).detach()
    actor = agent.trainer.policy.copy_actor()
    found = actor.act(observations, np.zeros((7, 0)), np.pad(noise, ((0, 0), (0, 1))), None)
    np.testing.assert_allclose(found[2], expected, atol=1e-4)


@pytest.mark.parametrize(("algorithm", "provider"), [(NPG, "adacurv-adam"), *((TRPO, name) for name in NAMES)])
def test_every_provider_swings_the_pendulum_up_with_it(algorithm, provider):
    env = make_vec_env("Pendulum-v1", 8, 0, workers=1)
    settings = SMALL | {"actor_layers": (32, 32), "critic_layers": (48, 48), "batch_size": 96}
    agent = algorithm("MlpPolicy", env, provider=provider, gamma=0.95, learning_rate=0.005, effort=0.75, **settings)
    assert evaluate_policy(agent.learn(7000), env, 16)[0] > -300  # hanging gives -1,200


def test_it_learns_a_choice_among_those_that_masks_allow():
    agent = TRPO("MlpPolicy", make_vec_env(Cards, 8, 0, workers=1), **SMALL).learn(2500)
    masks = np.array([[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 1, 1]], bool)
    assert agent.predict(np.zeros(4, int), deterministic=True, action_masks=masks)[0].tolist() == [6, 7, 8, 8]


@pytest.mark.parametrize("algorithm", [NPG, TRPO])
def test_a_step_toward_the_chances_of_choices_goes_halfway_to_their_likelihoods_top(algorithm):
    trainer = algorithm("MlpPolicy", "CartPole-v1", provider="cg", target_kl=10, **SMALL).trainer
    actor = linearised(trainer.policy, torch.randn(9, 4, generator=torch.Generator().manual_seed(0)))
    chances, now = torch.tensor([[0.55, 0.45]] * 9), trainer.schedule()
    objective = Objective(trainer.policy, actor, actor.fisher_of(None), Likelihood(chances), now)
    trainer._step(objective, now, False)
    step = actor.layout.read() - actor.params
    gains = [objective.try_step(share * step).gain for share in (1.6, 2, 2.5)]
    assert gains[1] == max(gains) > 0


def test_a_pole_that_falls_gets_a_second_critic_and_a_goal_that_is_reached_none():
    pole = TRPO("MlpPolicy", "CartPole-v1", **SMALL).learn(1280)
    lake = gym.make("FrozenLake-v1", desc=["SG"], is_slippery=False)
    for agent, is_wary in ((pole, True), (TRPO("MlpPolicy", lake, **SMALL).learn(1280), False)):
        assert torch.equal(*(q[0].weight for q in agent.policy.q)) != is_wary


def test_it_finds_the_one_reward_across_a_lake_by_the_shortest_way():
    env = make_vec_env("FrozenLake-v1", 16, 0, workers=1, env_kwargs={"is_slippery": False})
    agent = TRPO("MlpPolicy", env, **SMALL).learn(4000)
    assert evaluate_policy(agent, env, 16, return_episode_rewards=True) == ([1] * 16, [6] * 16)


@pytest.mark.parametrize(
    ("ending", "is_frozen", "decay"), [("terminated", False, 0.008), ("terminated", True, 0), ("truncated", False, 0)]
)
def test_an_actor_that_can_fall_forgets_an_input_that_tells_it_nothing(ending, is_frozen, decay):
    space = Box(-np.inf, np.inf, (2,))
    padded = TransformObservation(Clock(ending=ending), lambda seen: np.append(seen, np.float32(0)), space)
    agent = NPG("MlpPolicy", padded, anneal=False, target_kl=0.25, **SMALL)
    weight = agent.policy.mlp_extractor.policy_net[0].weight.requires_grad_(not is_frozen)
    agent.learn(1024)
    before = weight[:, 1].clone()
    agent.learn(1, reset_num_timesteps=False)
    assert_close(weight[:, 1], before * (1 - decay) ** agent.trainer.schedule().rounds)


def test_a_young_critic_works_hardest_however_the_run_is_cut_into_calls():
    trainer = TRPO("MlpPolicy", Point(), n_steps=1024).trainer

    def batches(earlier, steps, **changes):
        trainer.scheduler.earlier_steps = earlier
        now = trainer.scheduler.schedule(trainer.recipe.changed(changes), trainer.task, (steps - 1024, steps), 1)
        return now.rounds * now.critic_work

    assert [batches(0, steps) for steps in (2048, 50_000, 200_000, 10**7)] == [256, 128, 64, 32]
    assert batches(198_976, 1024) == 64 and batches(0, 200_000, effort=4) == 256
    assert batches(0, 200_000, n_critic_updates=20) == 20 * 1024 / 256


def test_the_replay_favours_its_newest_quarter():
    (store := ReplayBuffer(1000)).extend(1000, 1000, row_size=4)
    store.write(np.arange(999), gaps=1)
    drawn = samplers.steps(store, 20_000, np.random.default_rng(0))
    assert np.mean(drawn >= 750) == pytest.approx(0.5, abs=0.02)


def test_the_replay_has_a_bound_in_bytes():
    (store := ReplayBuffer(10**9)).extend(1, 0, row_size=40_000)
    assert store.capacity == 50_000


@pytest.mark.parametrize(
    ("env", "settings"), [(Echo("multi-binary"), {}), (Echo("box", "image"), {}), (Point(), {"use_sde": True})]
)
def test_what_it_cannot_do_is_refused_with_the_other_gradients_name(env, settings):
    with pytest.raises(ValueError, match="score"):
        TRPO("MlpPolicy", env, gradient="pathwise", **settings)
