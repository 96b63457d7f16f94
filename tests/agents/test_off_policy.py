"""The off-policy learner, against closed forms and dense matrices."""

import copy
import math
from typing import ClassVar

import numpy as np
import onnxruntime
import pytest
import torch
from driving import PATHS, collect, linearised, sampler
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation
from stable_baselines3.common.evaluation import evaluate_policy
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close
from toy_envs import Cards, Clock, Echo, Point
from toy_providers import NAMES, Counting, Faulty

from curvrl.agents import NPG, TRPO
from curvrl.agents.algorithms import OffPolicyLearner
from curvrl.agents.algorithms.losses import lambda_returns
from curvrl.agents.algorithms.review import q_beside_returns
from curvrl.agents.algorithms.weight_decay import AdaptiveWeightDecay
from curvrl.agents.buffers import samplers
from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.exploration.noise import Noise
from curvrl.agents.exploration.novelty import novelty_bonus
from curvrl.agents.natural_step.objective import Objective
from curvrl.agents.recipe.constants import SCHEDULE
from curvrl.envs import make_vec_env
from curvrl.errors import TrainingError
from curvrl.runs.policy import load_policy

SMALL = {"gradient": "pathwise", "actor_layers": (16,), "critic_layers": (32, 32), "batch_size": 64, "seed": 0}


def test_the_fisher_matrix_of_the_squashed_policy_is_the_hessian_of_its_kl():
    policy_kwargs = {"net_arch": [3], "ortho_init": False}
    agent = TRPO("MlpPolicy", Point(0, 10), gradient="pathwise", policy_kwargs=policy_kwargs)
    observations = torch.randn(9, 2)
    actor = linearised(agent.trainer.policy, observations)
    normal = agent.policy.get_distribution(observations).distribution
    kl = (
        kl_divergence(Normal(normal.loc.detach(), normal.scale.detach()), normal).sum(1).mean()
    )  # squashing changes no KL
    parameters = actor.layout.parameters
    kl_gradient = torch.cat([part.flatten() for part in torch.autograd.grad(kl, parameters, create_graph=True)])
    hessian_rows = (torch.autograd.grad(entry, parameters, retain_graph=True) for entry in kl_gradient)
    hessian = torch.stack([actor.layout.join(row) for row in hessian_rows])
    vector = torch.randn(len(kl_gradient))
    assert_close(actor.fisher(vector), hessian @ vector, atol=1e-4, rtol=1e-4)


class Linear(Clock):
    """The linear system `x' = 0.8x + u`, at a cost of `x² + u²`."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1)
        return self.x.astype(np.float32), {}

    def step(self, action):
        cost = self.x[0] ** 2 + action[0] ** 2
        self.x = 0.8 * self.x + action
        self.age += 1
        return self.x.astype(np.float32), -cost, False, self.age == 3, {}


def test_on_a_linear_system_the_gradient_is_that_of_the_closed_form():
    settings = {**SMALL, "actor_layers": (), "log_std_init": -1.5, "normalize": False, "gamma": 0.5, "batch_size": 256}
    settings |= {
        "target_kl": lambda _: 0,
        "learning_rate": lambda remaining: 0.01 * remaining,
        "gae_lambda": 0,
        "novelty_coef": 0,
    }
    agent = TRPO("MlpPolicy", make_vec_env(Linear, 16, 0, workers=1), n_critic_updates=32, **settings)
    agent.policy.action_net.weight.data[:] = 0
    trainer = agent.learn(256 * 24).trainer
    trainer.learner.action_type.entropy_coefficient = 0
    agent.batch_size = 4096
    objective = trainer.learner.actor_objective(sampler(agent), trainer.schedule())
    gradients = dict(zip(objective.actor.layout.names, objective.actor.layout.split(objective.gradient), strict=True))

    # With u near 0, V = -px² with p = 1 / (1 - 0.64γ), so dQ/du = -1.6γpx and the gain's gradient is that times x.
    states = trainer.buffer.read(
        "observations", samplers.steps(trainer.buffer, 4096, agent.replay_recency, np.random.default_rng(0))
    )
    through_tanh = (1 - torch.tanh(math.exp(-1.5) * torch.randn(100_000)) ** 2).mean().item()
    expected = -1.6 * 0.5 / (1 - 0.64 * 0.5) * np.mean(states**2) * through_tanh
    assert gradients["action_net.weight"][0, 0].item() == pytest.approx(expected, rel=0.15)


@PATHS
@pytest.mark.parametrize("ending", ["truncated", "terminated"])
def test_windows_stay_in_their_episodes_and_only_a_time_limit_is_bootstrapped(ending, callback):
    agent = TRPO("MlpPolicy", make_vec_env(Clock, 2, workers=1, env_kwargs={"ending": ending}), n_steps=6, **SMALL)
    agent.stagger = False
    buffer = agent.trainer.buffer
    buffer.buffer_size = 20
    for _ in range(4):  # enough for the ring buffer to wrap around
        collect(agent, callback())
    runs = samplers.windows(buffer, 500, 3, 2, np.random.default_rng(0))
    ages, next_ages = (buffer.read("observations", rows)[..., 0][runs.is_transition] for rows in runs)
    assert buffer.first > 0 and set(ages) == {0, 1, 2, 3} and (next_ages == ages + 1).all()
    assert (buffer.read("terminated", runs.rows)[runs.is_transition] == ((ages == 3) & (ending == "terminated"))).all()


def test_windows_are_no_longer_than_most_episodes():
    agent = TRPO("MlpPolicy", make_vec_env(Echo, 8, workers=1), n_steps=8, **SMALL).learn(64)
    runs = samplers.windows(agent.trainer.buffer, 500, 24, 2, np.random.default_rng(0))
    assert runs.is_transition.all() and 500 <= runs.rows.size < 700


def test_q_is_the_discounted_sum_up_to_a_termination():
    env = make_vec_env(Clock, 8, workers=1, env_kwargs={"ending": "terminated"})
    agent = TRPO("MlpPolicy", env, gamma=0.5, learning_rate=0.01, **SMALL).learn(2500)
    values = agent.policy.predict_values(torch.arange(4.0)[:, None]).flatten().tolist()
    assert values == pytest.approx([1.875, 1.75, 1.5, 1], abs=0.05)


@pytest.mark.parametrize(
    ("ending", "real"), [("terminated", (1.875 + 1.75 + 1.5 + 1) / 4), ("truncated", (2.5 + 3 + 4 + 6) / 4)]
)
def test_q_is_logged_beside_the_observed_returns_also_in_short_episodes(ending, real):
    env = make_vec_env(Clock, 8, workers=1, env_kwargs={"ending": ending})
    agent = TRPO("MlpPolicy", env, gamma=0.5, stagger=False, **SMALL).learn(1280)
    agent.policy.value_units.offset.fill_(10)
    agent.policy.value_units.scale.fill_(0)
    learner = agent.trainer.learner
    stats = q_beside_returns(learner, agent.trainer.schedule(), learner.constants)
    assert [stats["train/q"], stats["train/q_real"]] == pytest.approx([10, real], rel=0.03)


@pytest.mark.parametrize(
    ("ending", "given", "count"), [("truncated", None, 1), ("terminated", None, 2), ("truncated", 2, 2)]
)
def test_the_targets_take_the_lower_of_two_critics_once_an_episode_terminates(ending, given, count):
    env = make_vec_env(Clock, 8, workers=1, env_kwargs={"ending": ending})
    agent = TRPO("MlpPolicy", env, n_critics=given, gamma=0.5, gae_lambda=0, **SMALL).learn(1280)
    assert agent.logger.name_to_value["train/n_critics"] == count

    agent.policy.critic_target.networks[1].layers[-1].bias.data[0] -= 1000
    assert (td_targets(agent)[1].min() < -400) == (count == 2)


def td_targets(agent):
    """Samples sequences from the replay buffer, and returns them with their TD targets for rewards of 0."""
    replay_sampler = sampler(agent)
    sequences = replay_sampler.sequences(200, 8)
    with torch.no_grad():
        rewards = torch.zeros(sequences.reward.shape)
        return sequences, agent.trainer.learner.td_targets(
            sequences, rewards, replay_sampler.schedule, replay_sampler.rng
        )


def test_a_critic_that_joins_late_starts_near_the_trained_one_but_not_as_its_copy():
    env = make_vec_env(Clock, 8, workers=1)
    agent = TRPO("MlpPolicy", env, **SMALL).learn(1280)
    env.set_attr("ending", "terminated")
    agent.n_critic_updates = 0
    agent.learn(256, reset_num_timesteps=False)
    first, second = (network.layers[3].weight for network in agent.policy.critic.active)
    assert 0.05 < (second - first).norm() / first.norm() < 0.2


def test_lambda_returns_are_the_weighted_n_step_returns():
    rewards, next_values = torch.randn(2, 5, 1, dtype=torch.float64)
    gamma = 0.9
    lam = 0.6
    lambdas = torch.tensor([[lam]] * 4 + [[0]], dtype=torch.float64)
    returns = lambda_returns(rewards, torch.full_like(rewards, gamma), next_values, lambdas)
    n_step = [sum(gamma**k * rewards[k] for k in range(n)) + gamma**n * next_values[n - 1] for n in range(1, 6)]
    weights = [(1 - lam) * lam**k for k in range(4)] + [lam**4]
    assert_close(returns[0], sum(weight * value for weight, value in zip(weights, n_step, strict=True)))


def test_the_novelty_bonus_is_centred_and_ranks_by_the_error():
    bonus = novelty_bonus(
        torch.tensor([[1.0, -1], [2, 2], [0, 0], [9, 9]]), torch.zeros(4, 2), torch.tensor([1, 1, 1, 0]), 5
    )
    assert bonus.tolist() == [0, 1, -1, 5]


@pytest.mark.slow
def test_the_critic_predicts_the_random_features_of_seen_states_better_than_of_new_ones():
    agent = TRPO("MlpPolicy", make_vec_env(Point, 8, 0, workers=1), batch_size=64, seed=0).learn(3000)
    replayed = sampler(agent).sequences(200, 1)

    def error(obs):
        predicted = agent.policy.critic.active[0](obs, replayed.action[0])["novelty"]
        return (predicted - agent.policy.random_features(obs)).abs().mean()

    assert 5 * error(replayed.obs[0]) < error(replayed.obs[0] + 6)


def test_the_default_noise_has_unit_variance_and_its_stated_correlation():
    trainer = TRPO("MlpPolicy", Point(), anneal=False, **SMALL).trainer
    correlations = trainer.schedule().noise_correlations
    noise = Noise(None).draw(trainer.policy.parts, (400, 64), trainer.schedule(), np.random.default_rng(0))
    expected = sum(math.exp(-1 / steps) for steps in SCHEDULE.noise_time_constants) / len(correlations)
    assert (noise.var(), np.mean(noise[1:] * noise[:-1])) == pytest.approx((1, expected), abs=0.05)


def test_nothing_learns_before_learning_starts_and_tau_moves_the_targets():
    agent = TRPO("MlpPolicy", make_vec_env(Point, 8, 0, workers=1), learning_starts=1500, tau=1, **SMALL)
    initial = copy.deepcopy(dict(agent.policy.named_parameters()))
    assert_close(dict(agent.learn(1280).policy.named_parameters()), initial, rtol=0, atol=0)
    agent.learn(256, reset_num_timesteps=False)
    assert not torch.equal(agent.policy.action_net.weight, initial["action_net.weight"])
    assert_close(agent.policy.critic_target.state_dict(), agent.policy.critic.state_dict())


def slow_if_variant(provider):
    """AdaCurv's other variants differ from its Adam only in their second moments, which the providers' tests check."""
    return [pytest.mark.slow] if provider in ("adacurv-amsgrad", "adacurv-adagrad") else []


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow_if_variant(name)) for name in NAMES])
def test_every_provider_fits_the_critic(name):
    env = make_vec_env(Clock, 8, workers=1, env_kwargs={"ending": "terminated"})
    options = {"steps": 8} if name == "shp" else {"max_steps": 3} if "cg" in name or "adacurv" in name else {}
    settings = SMALL | {"critic_layers": (16,), "n_critics": 1, "learning_starts": 256, "update_ratio": 0.25}
    agent = TRPO("MlpPolicy", env, gamma=0.5, critic_provider=name, critic_provider_options=options, **settings)
    values = agent.learn(1280).policy.predict_values(torch.arange(4.0)[:, None]).flatten().tolist()
    assert values == pytest.approx([1.875, 1.75, 1.5, 1], abs=0.1)


@pytest.mark.filterwarnings("ignore:A zip holds no replay")
@pytest.mark.parametrize("provider", ["toy_providers:Counting", Counting()], ids=["by name", "an instance"])
def test_a_users_provider_fits_the_critic_and_is_saved_with_its_state(provider, tmp_path):
    agent = TRPO("MlpPolicy", Point(), critic_provider=provider, **SMALL).learn(1024)
    agent.save(tmp_path / "model")
    assert TRPO.load(tmp_path / "model").policy.optimizer.provider.calls == agent.policy.optimizer.provider.calls > 0
    obs = np.ones(2, np.float32)
    loaded_action = load_policy(tmp_path / "model").predict(obs, deterministic=True)[0]
    np.testing.assert_array_equal(loaded_action, agent.predict(obs, deterministic=True)[0])


class WithHead(OffPolicyLearner):
    auxiliary_heads: ClassVar = {"extra": 3}

    def critic_losses(self, outputs, batch):
        return super().critic_losses(outputs, batch) | {"extra": (outputs["extra"] - 1).square().mean()}


@pytest.mark.filterwarnings("ignore:A zip holds no replay")
def test_a_learner_class_is_saved_and_its_policy_acts_and_exports_without_it(curvrl, tmp_path):
    agent = TRPO("MlpPolicy", Point(), learner_class=WithHead, **SMALL).learn(1024)
    agent.save("model")
    loaded = TRPO.load("model", Point())
    assert_close(loaded.policy.state_dict(), agent.policy.state_dict(), rtol=0, atol=0)
    assert loaded.learn(1024).logger.name_to_value["train/extra_loss"] < 0.01

    obs = np.ones((1, 2), np.float32)
    expected = agent.predict(obs, deterministic=True)[0]
    np.testing.assert_array_equal(load_policy("model.zip").predict(obs, deterministic=True)[0], expected)
    curvrl("export model.zip --out policy.onnx")
    exported = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": obs})[0]
    np.testing.assert_allclose(exported, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("length", "settings", "gamma"), [(2, {}, 0.95), (8, {}, 1 - 1 / 24), (8, {"gamma": 0.99}, 0.99)]
)
def test_the_horizon_is_at_most_three_episodes_unless_gamma_is_given(length, settings, gamma):
    env = make_vec_env(Point, 16, 0, workers=1, env_kwargs={"max_episode_steps": length})
    agent = TRPO("MlpPolicy", env, n_steps=256, n_critic_updates=0, **SMALL, **settings).learn(4096)
    assert agent.logger.name_to_value["train/gamma"] == pytest.approx(gamma)


def test_only_the_critic_learns_before_actor_starts():
    agent = TRPO("MlpPolicy", make_vec_env(Point, 8, 0, workers=1), actor_starts=1500, **SMALL)
    initial = agent.policy.action_net.weight.clone()
    logged = agent.learn(1280).logger.name_to_value
    assert torch.equal(agent.policy.action_net.weight, initial)
    assert logged["train/actor_is_waiting"] == 1 and logged["train/value_loss"] > 0
    agent.learn(256, reset_num_timesteps=False)
    assert not torch.equal(agent.policy.action_net.weight, initial)


@pytest.mark.parametrize(("transitions", "expected"), [(1000, 0.4), (120_000, 0.1)])
def test_the_weight_decay_is_the_noise_over_the_signal_and_decreases_with_more_data(transitions, expected):
    weight_decay = AdaptiveWeightDecay(OffPolicyLearner.constants)
    weight_decay.observe(q=torch.tensor([1.0, -1]), td_target=torch.tensor([3.0, -3]))
    assert weight_decay.value(0.1, transitions) == pytest.approx(expected)


@pytest.mark.parametrize("fault", ["raises", "nan"])
def test_a_critics_provider_that_fails_moves_no_weight_and_then_stops_the_run(fault):
    agent = TRPO("MlpPolicy", Point(), critic_provider=Faulty(fault), **SMALL)
    initial = copy.deepcopy(dict(agent.policy.named_parameters()))
    with pytest.warns(RuntimeWarning, match="skipped"), pytest.raises(TrainingError, match="critic"):
        agent.learn(4000)
    assert_close(dict(agent.policy.named_parameters()), initial, rtol=0, atol=0)


def test_the_workers_copy_has_the_policys_mean_and_noise():
    agent = TRPO("MlpPolicy", Point(0, 10), **SMALL)
    torch.nn.init.normal_(agent.policy.action_net.weight)
    observations, noise = np.random.default_rng(0).normal(size=(2, 7, 2)).astype(np.float32)
    normal = agent.policy.get_distribution(torch.tensor(observations)).distribution
    expected = 5 + 5 * torch.tanh(normal.loc + normal.scale * torch.tensor(noise)).detach()
    actor = agent.trainer.policy.copy_actor()
    actions = actor.act(observations, np.zeros((7, 0)), noise, None)[2]
    np.testing.assert_allclose(actions, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "provider"),
    [
        (NPG, "adacurv-adam"),
        *(pytest.param(TRPO, name, marks=[] if name in ("cg", "shp") else [pytest.mark.slow]) for name in NAMES),
    ],
)
def test_every_provider_swings_the_pendulum_up(algorithm, provider):
    env = make_vec_env("Pendulum-v1", 8, 0, workers=1)
    settings = SMALL | {"actor_layers": (32, 32), "critic_layers": (48, 48), "batch_size": 96}
    agent = algorithm("MlpPolicy", env, provider=provider, gamma=0.95, learning_rate=0.005, effort=0.75, **settings)
    assert evaluate_policy(agent.learn(7000), env, 16)[0] > -300  # hanging gives -1,200


def test_it_learns_the_best_discrete_action_that_the_masks_allow():
    agent = TRPO("MlpPolicy", make_vec_env(Cards, 8, 0, workers=1), **SMALL).learn(2500)
    masks = np.array([[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 1, 1]], bool)
    assert agent.predict(np.zeros(4, int), deterministic=True, action_masks=masks)[0].tolist() == [6, 7, 8, 8]


@pytest.mark.parametrize("algorithm", [NPG, TRPO])
def test_a_discrete_actor_takes_half_of_newtons_step(algorithm):
    trainer = algorithm("MlpPolicy", "CartPole-v1", provider="cg", target_kl=10, **SMALL).trainer
    actor = linearised(trainer.policy, torch.randn(9, 4, generator=torch.Generator().manual_seed(0)))
    probabilities = torch.tensor([[0.55, 0.45]] * 9)

    def likelihood(outputs):
        return (probabilities * outputs[0].log_softmax(1)).sum(1)

    objective = Objective(trainer.policy, actor, actor.fisher_of(None), likelihood, trainer.schedule(), 0.5)
    trainer.natural_step.take(objective, trainer.schedule())
    step = actor.layout.read() - actor.params
    gains = [objective.try_step(share * step).gain for share in (1.6, 2, 2.5)]
    assert gains[1] == max(gains) > 0


@pytest.mark.slow
def test_it_finds_the_shortest_path_to_frozen_lakes_sparse_reward():
    env = make_vec_env("FrozenLake-v1", 16, 0, workers=1, env_kwargs={"is_slippery": False})
    agent = TRPO("MlpPolicy", env, **SMALL).learn(4000)
    assert evaluate_policy(agent, env, 16, return_episode_rewards=True) == ([1] * 16, [6] * 16)


@pytest.mark.parametrize(("is_frozen", "decay"), [(False, 0.01), (True, 0)])
def test_the_actors_weights_for_a_constant_input_decay_unless_frozen(is_frozen, decay):
    padded = TransformObservation(Clock(), lambda obs: np.append(obs, np.float32(0)), Box(-np.inf, np.inf, (2,)))
    agent = NPG("MlpPolicy", padded, anneal=False, target_kl=0.25, actor_input_decay=0.02, **SMALL)
    weight = agent.policy.mlp_extractor.policy_net[0].weight.requires_grad_(not is_frozen)
    agent.learn(1024)
    before = weight[:, 1].clone()
    agent.learn(1, reset_num_timesteps=False)
    assert_close(weight[:, 1], before * (1 - decay) ** agent.trainer.schedule().actor_steps)


def test_the_update_ratio_decays_with_the_total_steps_over_all_learn_calls():
    trainer = TRPO("MlpPolicy", Point(), n_steps=4096).trainer

    def update_ratio(earlier, steps, **changes):
        trainer.scheduler.earlier_steps = earlier
        schedule = trainer.scheduler.schedule(trainer.recipe.changed(changes), trainer.task, (steps - 4096, steps), 1)
        return schedule.actor_steps * schedule.critic_steps / 4096

    first = SCHEDULE.first_update_ratio
    later = 4 * SCHEDULE.update_ratio_steps
    assert update_ratio(0, later) == update_ratio(later - 4096, 4096) == pytest.approx(first / 2, rel=0.05)
    assert update_ratio(0, later, effort=4) == pytest.approx(2 * first, rel=0.05)
    assert update_ratio(0, 10**7, update_ratio=0.75) == pytest.approx(0.75, rel=0.05)
    assert update_ratio(0, later, n_critic_updates=32) == pytest.approx(32 / trainer.recipe.batch_size, rel=0.1)


@pytest.mark.parametrize(("recency", "share"), [(1, 0.25), (2, 0.5)])
def test_recency_sets_the_share_of_samples_from_the_newest_quarter_of_the_replay_buffer(recency, share):
    buffer = ReplayBuffer(1000)
    buffer.extend(1000, 1000, row_size=4)
    buffer.write(np.arange(999), gaps=1)
    sampled_rows = samplers.steps(buffer, 20_000, recency, np.random.default_rng(0))
    assert np.mean(sampled_rows >= 750) == pytest.approx(share, abs=0.02)


def test_the_replay_buffer_has_a_bound_in_bytes():
    buffer = ReplayBuffer(10**9)
    buffer.extend(1, 0, row_size=40_000)
    assert buffer.capacity == 50_000


def test_state_dependent_exploration_is_refused_with_a_message_that_names_the_score_gradient():
    with pytest.raises(ValueError, match="score"):
        TRPO("MlpPolicy", Point(), gradient="pathwise", use_sde=True)


def test_a_short_run_logs_its_wait_and_its_values_and_counts_its_transitions():
    agent = TRPO("MlpPolicy", Point(), n_steps=128, learning_starts=200, actor_starts=0, critic_layers=(8,))
    logged = agent.learn(128).logger.name_to_value
    assert logged["train/actor_is_waiting"] == 1
    logged = agent.learn(256, reset_num_timesteps=False).logger.name_to_value
    assert logged["train/actor_is_waiting"] == 0 and {"train/q", "train/q_real"} <= logged.keys()
    assert agent.replay_buffer.size() == 384
