"""Giving an agent the networks and statistics of another, whose settings and task may differ."""

from typing import Any

import torch
from torch import nn

from curvrl.agents.policy.building import ACTIVATIONS, set_critic_activation
from curvrl.agents.policy.q_policy import QPolicy
from curvrl.agents.policy.spaces import require_same_spaces
from curvrl.agents.sb3.algorithm import Algorithm
from curvrl.errors import require

#: An actor's weights are of no use with another of these.
OF_THE_ACTOR = ("gradient", "actor_layers", "actor_activation", "use_sde", "normalize_observations", "memory")
_OF_THE_CRITIC = (
    "value_net",
    "critic.",
    "critic_target.",
    "is_fitted",
    "value_units.",
    "dynamics_target.",
    "random_features.",
)


def shape_of(earlier: Algorithm) -> dict[str, Any]:
    """The settings with which a new agent has its networks. An activation that has no name is None."""
    network = earlier.trainer.policy.network
    critic: Any = (
        [layer for layer in list(network.critic.active[0].layers)[:-1] if not isinstance(layer, nn.LayerNorm)]
        if isinstance(network, QPolicy)
        else network.mlp_extractor.value_net
    )
    shape = {
        name: getattr(earlier.recipe, name)
        for name in ("gradient", "use_sde", "normalize_observations", "n_critics", "critic_only")
    }
    if isinstance(network, QPolicy):  # these decide the critic's heads
        shape |= {name: getattr(earlier.recipe, name) for name in ("novelty_coef", "dynamics_coef")}
    for role, layers in (("actor", list(network.mlp_extractor.policy_net)), ("critic", list(critic))):
        (name, *others) = {type(layer).__name__.lower() for layer in layers[1::2]} or {"tanh"}
        shape[f"{role}_activation"] = name if name in ACTIVATIONS and not others else None
        shape[f"{role}_layers"] = tuple(layer.out_features for layer in layers if isinstance(layer, nn.Linear))
    return shape | {"memory": earlier.trainer.policy.state_size}


@torch.no_grad()
def transfer_weights(earlier: Algorithm, agent: Algorithm, needs_all: bool, keeps_noise: bool = True) -> None:
    """Unless it `needs_all`, a critic of another shape starts afresh. Quantities keep their place in their range."""
    require_same_spaces(earlier, agent, bounds_too=False)
    (old, saved), (new, state) = ((own.trainer, own.trainer.state_dict()) for own in (earlier, agent))
    require(
        old.recipe.gradient == new.recipe.gradient,
        f"These weights are of the {old.recipe.gradient} gradient, and the agent has the {new.recipe.gradient} one. "
        f'Make it with gradient="{old.recipe.gradient}".',
    )

    def shapes(own: dict[str, Any], of_critic: bool) -> dict[str, Any]:
        names = (name for name in own["policy"] if ".normaliser." not in name)
        return {
            name: own["policy"][name].shape
            for name in names
            if any(part in name for part in _OF_THE_CRITIC) == of_critic
        }

    has_critic = shapes(state, True) == shapes(saved, True)
    require(
        shapes(state, False) == shapes(saved, False)
        and (has_critic or not needs_all)
        and old.policy.network.squash_output == new.policy.network.squash_output,
        "These weights are of other networks than the agent's. Give it the same layers, or go on with TRPO.load.",
    )
    require(
        new.policy.normaliser or not old.policy.normaliser or old.policy.normaliser.count.isinf(),
        "These weights need the statistics that they come with. Leave normalize on, and the VecNormalize out.",
    )
    names = [*shapes(state, False), *(shapes(state, True) if has_critic else ())]
    weights = state["policy"] | {name: saved["policy"][name] for name in names if keeps_noise or name != "log_std"}
    if own := new.policy.normaliser:  # a policy that has none must go on seeing what it saw
        statistics = old.policy.normaliser.state_dict() if old.policy.normaliser else own.pass_through()
        weights |= {name: statistics[name.rpartition(".")[2]] for name in weights if ".normaliser." in name}
        state["observations"] = saved["observations"]
    if has_critic:
        state["learner"] = saved["learner"]
        state["scheduler"]["horizon"] = saved["scheduler"]["horizon"]
        both_have_adam = all(isinstance(trainer.policy.network.optimizer, torch.optim.Adam) for trainer in (old, new))
        same_provider = old.recipe.critic_provider and old.recipe.critic_provider == new.recipe.critic_provider
        if needs_all and (both_have_adam or same_provider):
            state["critic_optimizer"] = saved["critic_optimizer"]
        if new.recipe.gradient == "score":
            set_critic_activation(new.policy.network, name := shape_of(earlier)["critic_activation"])
            new.recipe = new.recipe.model_copy(update={"critic_activation": name})
    if not (old.updates or old.is_waiting):  # weights that are as they were made have nothing to keep
        state["first_sizes"] = {name: size for name, size in saved["first_sizes"].items() if name in names}
    new.load_state_dict(state | {"policy": weights})
    network: Any = new.policy.network
    before = old.policy.parts
    after = new.policy.parts
    if isinstance(network, QPolicy) and network.squash_output and not keeps_noise:
        network.set_noise(network.log_std_init)
    if not network.squash_output and ((before.low != after.low) | (before.high != after.high)).any():
        ends = before.low, before.high, after.low, after.high
        low, high, new_low, new_high = (torch.as_tensor(own, device=network.device) for own in ends)
        ratio = ((new_high - new_low) / (high - low)).nan_to_num(1, 1).clamp_min(1e-12)
        last = network.action_net
        last.weight[: len(ratio)] *= ratio[:, None]
        last.bias[: len(ratio)] = new_low + ratio * (last.bias[: len(ratio)] - low)
        network.log_std += ratio.log() * keeps_noise if network.log_std.shape[-1] == len(ratio) else 0
    new.take_over()
    agent._last_obs = None
