"""Copies the networks and statistics of one agent into another, whose settings and task may differ."""

from typing import Any

import torch
from torch import nn

from curvrl.agents.policy.building import ACTIVATIONS, set_critic_activation
from curvrl.agents.policy.q_policy import QPolicy
from curvrl.agents.policy.spaces import require_same_spaces
from curvrl.agents.sb3.algorithm import Algorithm
from curvrl.errors import require

#: The settings that must stay the same for an actor's weights to be usable.
ACTOR_SETTINGS = (
    "gradient",
    "actor_layers",
    "actor_activation",
    "use_sde",
    "normalize_observations",
    "memory",
    "convolutions",
    "board_convolutions",
)
#: A weight belongs to the critic if its name contains one of these.
_CRITIC_NAME_PARTS = (
    "value_net",
    "critic.",
    "critic_target.",
    "is_fitted",
    "value_units.",
    "dynamics_target.",
    "random_features.",
)


def architecture_of(earlier: Algorithm) -> dict[str, Any]:
    """Return the settings that give a new agent the networks of `earlier`. An activation without a name is None."""
    network = earlier.trainer.policy.network
    critic: Any = (
        [layer for layer in list(network.critic.active[0].layers)[:-1] if not isinstance(layer, nn.LayerNorm)]
        if isinstance(network, QPolicy)
        else network.mlp_extractor.value_net
    )
    shape = {
        name: getattr(earlier.recipe, name)
        for name in ("gradient", "use_sde", "normalize_observations", "n_critics", "critic_only", "board_convolutions")
    }
    if isinstance(network, QPolicy):  # these decide the critic's heads
        shape |= {name: getattr(earlier.recipe, name) for name in ("novelty_coef", "dynamics_coef")}
    for role, layers in (("actor", list(network.mlp_extractor.policy_net)), ("critic", list(critic))):
        (name, *others) = {type(layer).__name__.lower() for layer in layers[1::2]} or {"tanh"}
        shape[f"{role}_activation"] = name if name in ACTIVATIONS and not others else None
        shape[f"{role}_layers"] = tuple(layer.out_features for layer in layers if isinstance(layer, nn.Linear))
    return shape | {"memory": earlier.trainer.policy.state_size, "convolutions": bool(earlier.recipe.convolutions)}


@torch.no_grad()
def transfer_weights(earlier: Algorithm, agent: Algorithm, needs_all: bool, keeps_noise: bool = True) -> None:
    """Copy the weights and statistics of `earlier` into `agent`.

    A critic of another shape is refused if `needs_all`, and otherwise starts afresh. If the action bounds differ,
    continuous actions are rescaled to keep their relative position between the bounds.
    """
    require_same_spaces(earlier, agent, bounds_too=False)
    old = earlier.trainer
    new = agent.trainer
    old_state = old.state_dict()
    new_state = new.state_dict()
    require(
        old.recipe.gradient == new.recipe.gradient,
        f"These weights are of the {old.recipe.gradient} gradient, and the agent has the {new.recipe.gradient} one. "
        f'Make it with gradient="{old.recipe.gradient}".',
    )

    def shapes(trainer_state: dict[str, Any], of_critic: bool) -> dict[str, Any]:
        names = (name for name in trainer_state["policy"] if ".normaliser." not in name)
        return {
            name: trainer_state["policy"][name].shape
            for name in names
            if any(part in name for part in _CRITIC_NAME_PARTS) == of_critic
        }

    critics_match = shapes(new_state, True) == shapes(old_state, True)
    require(
        shapes(new_state, False) == shapes(old_state, False)
        and (critics_match or not needs_all)
        and old.policy.network.squash_output == new.policy.network.squash_output,
        "These weights are of other networks than the agent's. Give it the same layers, or go on with TRPO.load.",
    )
    require(
        new.policy.normaliser or not old.policy.normaliser or old.policy.normaliser.count.isinf(),
        "These weights need the statistics that they come with. Leave normalize on, and the VecNormalize out.",
    )
    names = [*shapes(new_state, False), *(shapes(new_state, True) if critics_match else ())]
    weights = new_state["policy"] | {
        name: old_state["policy"][name] for name in names if keeps_noise or name != "log_std"
    }
    if normaliser := new.policy.normaliser:  # weights trained without a normaliser must still get raw observations
        statistics = old.policy.normaliser.state_dict() if old.policy.normaliser else normaliser.pass_through()
        weights |= {name: statistics[name.rpartition(".")[2]] for name in weights if ".normaliser." in name}
        new_state["observations"] = old_state["observations"]
    if critics_match:
        new_state["learner"] = old_state["learner"]
        new_state["scheduler"]["horizon"] = old_state["scheduler"]["horizon"]
        both_have_adam = all(isinstance(trainer.policy.network.optimizer, torch.optim.Adam) for trainer in (old, new))
        same_provider = old.recipe.critic_provider and old.recipe.critic_provider == new.recipe.critic_provider
        if needs_all and (both_have_adam or same_provider):
            new_state["critic_optimizer"] = old_state["critic_optimizer"]
        if new.recipe.gradient == "score":
            set_critic_activation(new.policy.network, name := architecture_of(earlier)["critic_activation"])
            new.recipe = new.recipe.model_copy(update={"critic_activation": name})
    if not (old.updates or old.is_waiting):  # untrained weights must not count as inherited
        new_state["first_sizes"] = {name: size for name, size in old_state["first_sizes"].items() if name in names}
    new.load_state_dict(new_state | {"policy": weights})
    network: Any = new.policy.network
    old_actions = old.policy.parts
    new_actions = new.policy.parts
    if isinstance(network, QPolicy) and network.squash_output and not keeps_noise:
        network.set_noise(network.log_std_init)
    if (
        not network.squash_output
        and ((old_actions.low != new_actions.low) | (old_actions.high != new_actions.high)).any()
    ):
        bounds = old_actions.low, old_actions.high, new_actions.low, new_actions.high
        low, high, new_low, new_high = (torch.as_tensor(bound, device=network.device) for bound in bounds)
        ratio = ((new_high - new_low) / (high - low)).nan_to_num(1, 1).clamp_min(1e-12)
        output_layer = network.action_net
        output_layer.weight[: len(ratio)] *= ratio[:, None]
        output_layer.bias[: len(ratio)] = new_low + ratio * (output_layer.bias[: len(ratio)] - low)
        if keeps_noise and network.log_std.shape[-1] == len(ratio):
            network.log_std += ratio.log()
    new.adopt_weights()
    agent._last_obs = None
