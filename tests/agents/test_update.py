"""One update, against sb3-contrib and against measurements made with torch's own distributions."""

import copy

import dense
import numpy as np
import pytest
import sb3_contrib
import torch
from driving import collect, linearised
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.distributions import kl_divergence
from torch.testing import assert_close
from toy_envs import ACTION_SPACES, Echo
from toy_providers import Faulty, Spy

from curvrl.agents import NPG, TRPO
from curvrl.envs import make_vec_env
from curvrl.errors import TrainingError


def collected(algorithm=TRPO, actions="box", observations="vector", callback=None, **settings):
    """Returns an agent with a full rollout buffer."""
    env = make_vec_env("Echo-v0", 4, 0, workers=1, env_kwargs={"actions": actions, "observations": observations})
    if algorithm is not sb3_contrib.TRPO:
        settings["preset"] = "plain"
    agent = algorithm("MultiInputPolicy" if observations == "dict" else "MlpPolicy", env, n_steps=32, **settings)
    collect(agent, callback, 128)
    return agent


def distributions(policy, observations):
    parts = policy.get_distribution(observations).distribution
    return parts if isinstance(parts, list) else [parts]


def joint_kl(old, new):
    """Returns the KL summed over the action's dimensions and averaged over the observations."""
    return sum(kl_divergence(p, q).reshape(len(p.mean), -1).sum(1).mean() for p, q in zip(old, new, strict=True))


def measured_kl(agent):
    """Runs one update and returns the joint KL between the policies before and after it."""
    observations = next(agent.rollout_buffer.get(None)).observations
    with torch.no_grad():
        old = distributions(agent.policy, observations)
    agent.train()
    with torch.no_grad():
        return float(joint_kl(old, distributions(agent.policy, observations)))


class Features(BaseFeaturesExtractor):
    """An extractor that actor and critic share. Its name for its layers must not make them count as the critic's."""

    def __init__(self, observation_space, layer=nn.Identity):
        super().__init__(observation_space, 6)
        self.value_in_name_only = nn.Sequential(nn.Linear(2, 6), layer(), nn.Tanh())

    def forward(self, observations):
        return self.value_in_name_only(observations)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.ELU], ids=["compiled", "compiled relu", "torch"])
@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_the_fisher_matrix_is_the_hessian_of_the_joint_kl(actions, activation):
    settings = {"net_arch": [4, 3], "activation_fn": activation, "ortho_init": False, "log_std_init": -0.4}
    agent = collected(actions=actions, policy_kwargs=settings)
    policy = agent.policy
    observations = torch.randn(9, 2)
    actor = linearised(agent.trainer.policy, observations)
    assert agent.trainer.policy.is_compiled == (activation is not nn.ELU)
    with torch.no_grad():
        old = distributions(policy, observations)
    parameters = actor.layout.parameters
    kl = joint_kl(old, distributions(policy, observations))
    kl_gradient = torch.cat([part.flatten() for part in torch.autograd.grad(kl, parameters, create_graph=True)])
    vector = torch.randn_like(kl_gradient)
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(kl_gradient @ vector, parameters)])
    assert_close(actor.fisher(vector), expected)
    parts = actor.fisher.minibatches(3)
    assert len(parts) == 3
    assert_close(sum(part(vector) for part in parts) / 3, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # sb3-contrib averages an empty list of critic losses
@pytest.mark.parametrize("actions, dimensions", [("box", 2), ("discrete", 1), ("multi-binary", 3)])
def test_trpo_with_cg_takes_the_step_of_sb3_contrib(actions, dimensions):
    shared = {"actions": actions, "cg_max_steps": 5, "n_critic_updates": 0, "seed": 0}
    sb3_agent = collected(sb3_contrib.TRPO, target_kl=0.01, cg_damping=0.1, **shared)
    joint = {"target_kl": 0.01 * dimensions, "cg_damping": 0.1 * dimensions, "policy_kwargs": {"log_std_init": 0}}
    our_agent = collected(provider="cg", **joint, **shared)
    vars(sb3_agent.rollout_buffer).update(copy.deepcopy(vars(our_agent.rollout_buffer)))
    before = dense.flat_parameters(sb3_agent.policy)
    sb3_agent.train()
    our_agent.train()
    sb3_step, our_step = (dense.flat_parameters(agent.policy) - before for agent in (sb3_agent, our_agent))
    assert (our_step - sb3_step).norm() < 0.02 * sb3_step.norm()


@pytest.mark.parametrize("dimensions", [1, 6, 17])
@pytest.mark.parametrize("algorithm, max_ratio", [(TRPO, 1.0), (NPG, 1.15)])
def test_target_kl_bounds_the_joint_kl(algorithm, max_ratio, dimensions):
    space = spaces.Box(-1, 1, (dimensions,))
    agent = collected(algorithm, space, target_kl=0.01, provider="cg", cg_damping=1e-3, seed=0)
    assert 0.005 < measured_kl(agent) <= 0.01 * max_ratio


def test_annealing_lowers_the_kl_bound_linearly():
    agent = collected(target_kl=0.02, anneal=True, planned_steps=256, provider="cg", cg_damping=1e-3, seed=0)
    for bound in (0.0105, 0.001):
        assert 0.6 * bound < measured_kl(agent) <= bound
        collect(agent)


def test_the_bound_holds_with_state_dependent_exploration():
    agent = collected(use_sde=True, target_kl=0.02, seed=0)
    observations = next(agent.rollout_buffer.get(None)).observations
    with torch.no_grad():
        old = distributions(agent.policy, observations)
    agent.train()
    assert 0.002 < joint_kl(old, distributions(agent.policy, observations)).item() <= 0.02


@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_the_entropy_bonus_adds_the_gradient_of_the_entropy(actions):
    gradients = []
    for weight in (0.0, 0.5):
        agent = collected(actions=actions, provider=Spy(), ent_coef=weight, seed=0, policy_kwargs={"ortho_init": False})
        observations = next(agent.rollout_buffer.get(None)).observations
        parameters = linearised(agent.trainer.policy, observations).layout.parameters
        entropy = agent.policy.get_distribution(observations).entropy().mean()
        parts = torch.autograd.grad(entropy, parameters, materialize_grads=True)
        agent.train()
        gradients.append(agent.provider.gradient)
    assert_close(gradients[1] - gradients[0], 0.5 * torch.cat([part.flatten() for part in parts]))


def test_only_means_outside_the_bounds_are_penalised():
    gradients = []
    for weight in (0.0, 0.5):
        agent = collected(actions=spaces.Box(-1, 2, (3,)), provider=Spy(), bound_coef=weight, seed=0)
        agent.policy.action_net.weight.data[:] = 0
        agent.policy.action_net.bias.data[:] = torch.tensor([-1.5, 1.5, 4])
        layout = linearised(agent.trainer.policy, torch.zeros(2, 2)).layout
        agent.train()
        gradients.append(dict(zip(layout.names, layout.split(agent.provider.gradient), strict=True)))
    assert_close(gradients[1]["action_net.bias"] - gradients[0]["action_net.bias"], torch.tensor([0.5, 0, -2]))


@pytest.mark.filterwarnings("ignore:.*are clipped")
@pytest.mark.parametrize("ratio", [0.25, 3])
def test_the_noise_reaches_final_std_ratio_if_it_does_not_affect_the_reward(ratio):
    env = make_vec_env("Clock-v0", 4, 0, workers=1)
    agent = TRPO(
        "MlpPolicy", env, gradient="score", n_steps=32, final_std_ratio=ratio, target_kl=0.1, n_critic_updates=1, seed=0
    )
    agent.learn(128 * 30)
    assert agent.policy.log_std.item() == pytest.approx(agent.log_std_init + np.log(ratio), abs=0.2)


@pytest.mark.filterwarnings("ignore:.*are clipped")
def test_the_noise_stays_wide_until_late_in_the_run():
    env = make_vec_env("Clock-v0", 4, 0, workers=1)
    agent = TRPO("MlpPolicy", env, gradient="score", n_steps=32, target_kl=0.1, planned_steps=128 * 30, seed=0)
    agent.learn(128 * 18)
    assert agent.policy.log_std.item() == pytest.approx(agent.log_std_init + 0.4 * np.log(0.2), abs=0.15)


@pytest.mark.parametrize(
    "algorithm, fault, reason",
    [
        *((algorithm, "nan", "not finite") for algorithm in (NPG, TRPO)),
        (NPG, "inf", "not finite"),
        (NPG, "0", "is zero"),
        (NPG, "raises", "no idea"),
        (TRPO, "downhill", "downhill"),
    ],
)
def test_a_failed_update_changes_no_weight_and_repeated_failure_is_an_error(algorithm, fault, reason):
    agent = collected(algorithm, provider=Faulty(fault), seed=0)
    before = dense.flat_parameters(agent.policy)
    with pytest.warns(RuntimeWarning, match=reason), pytest.raises(TrainingError, match=f"in a row.*{reason}"):
        agent.learn(2000)
    assert torch.equal(dense.flat_parameters(agent.policy), before)
    assert reason in agent.logger.name_to_value["train/skip_reason"]


def test_a_zero_gradient_gives_a_zero_step():
    agent = collected(ent_coef=0, n_critic_updates=0)
    agent.rollout_buffer.advantages[:] = 0
    before = dense.flat_parameters(agent.policy)
    agent.train()
    assert torch.equal(dense.flat_parameters(agent.policy), before)


@pytest.mark.parametrize("actions", ["discrete", "multi-discrete", "multi-binary"])
def test_saturated_logits_stay_finite(actions):
    agent = collected(actions=actions, seed=0)
    agent.policy.action_net.bias.data[0] = 500
    agent.learn(256)
    assert dense.flat_parameters(agent.policy).isfinite().all()
    assert np.isfinite(agent.logger.name_to_value["train/kl_divergence_loss"])


def test_the_critic_leaves_a_shared_extractor_and_frozen_layers_alone():
    agent = collected(policy_kwargs={"features_extractor_class": Features}, seed=0)
    frozen = agent.policy.mlp_extractor.policy_net[0].requires_grad_(False)
    before = copy.deepcopy(agent.policy)
    actor_only = copy.deepcopy(agent)
    actor_only.n_critic_updates = 0
    for model in (agent, actor_only):
        model.train()
    actor_only_policy = actor_only.policy
    probe = torch.randn(5, 2)
    assert not torch.equal(
        *(dense.flat_parameters(policy.features_extractor) for policy in (before, actor_only_policy))
    )
    assert torch.equal(frozen.weight, before.mlp_extractor.policy_net[0].weight)
    assert torch.equal(*(distributions(policy, probe)[0].mean for policy in (actor_only_policy, agent.policy)))
    assert not torch.equal(*(policy.predict_values(probe) for policy in (actor_only_policy, agent.policy)))


@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm1d(6)], ids=["dropout", "batch norm"])
def test_a_vanishing_step_has_no_kl_with_dropout_or_batch_norm(layer):
    settings = {"features_extractor_class": Features, "features_extractor_kwargs": {"layer": layer}}
    agent = collected(NPG, policy_kwargs=settings, target_kl=1e-12, seed=0)
    agent.policy.set_training_mode(True)
    agent.train()
    assert agent.logger.name_to_value["train/kl_divergence_loss"] < 1e-7
    assert abs(agent.logger.name_to_value["train/policy_objective"]) < 1e-4


def test_batch_norms_statistics_stay_fixed():
    settings = {"features_extractor_class": Features, "features_extractor_kwargs": {"layer": lambda: nn.BatchNorm1d(6)}}
    layer = collected(policy_kwargs=settings).learn(256).policy.features_extractor.value_in_name_only[1]
    assert not layer.running_mean.any() and layer.bias.any()


@pytest.mark.filterwarnings("error")
def test_rejected_line_searches_raise_no_warning_and_the_critic_still_learns():
    settings = {
        "gradient": "score",
        "line_search_max_iter": 1,
        "target_kl": 30,
        "cg_damping": 1e-6,
        "provider": "cg",
        "anneal": False,
    }
    agent = TRPO("MlpPolicy", "Pendulum-v1", n_steps=64, n_critic_updates=1, seed=0, **settings)
    refusals = ""
    for _ in range(20):
        actor, critic = (dense.flat_parameters(net) for net in (agent.policy.action_net, agent.policy.value_net))
        is_refused = "train/skip_reason" in agent.learn(64, reset_num_timesteps=False).logger.name_to_value
        assert torch.equal(actor, dense.flat_parameters(agent.policy.action_net)) == is_refused
        assert not torch.equal(critic, dense.flat_parameters(agent.policy.value_net))
        refusals += "x" if is_refused else "."
    assert "xxxxxx" in refusals


def test_logits_of_minus_infinity_train_as_very_low_ones_do():
    def trained(lowest):
        class MasksLastAction(ActorCriticPolicy):
            def _get_action_dist_from_latent(self, latent):
                logits = self.action_net(latent).masked_fill(torch.tensor([False, False, True]), lowest)
                return self.action_dist.proba_distribution(logits)

        agent = TRPO(MasksLastAction, Echo("discrete"), n_steps=32, ent_coef=0.01, seed=0).learn(96)
        assert agent.logger.name_to_value["train/kl_divergence_loss"] > 0
        return dense.flat_parameters(agent.policy)

    assert_close(trained(-np.inf), trained(-1e8))
