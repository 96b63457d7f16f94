"""Starting a run from the weights and statistics of an earlier one."""

from typing import Any

from torch import nn

from curvrl.agents.agent import Agent
from curvrl.agents.policy import ACTIVATIONS
from curvrl.agents.support import require_same_shapes
from curvrl.errors import require
from curvrl.runs.run.config import TrainConfig


def shaped_like(earlier: Agent, config: TrainConfig) -> TrainConfig:
    """`config` with the earlier networks' shape. The critic may be given another, and then starts afresh."""
    networks: Any = earlier.policy.mlp_extractor
    inherited: dict[str, Any] = {}
    for role, layers in (("actor", networks.policy_net), ("critic", networks.value_net)):
        names = {type(layer).__name__.lower() for layer in layers[1::2]} or {"tanh"}
        require(
            len(names) == 1 and names <= ACTIVATIONS.keys(),
            f"{config.init_from} has layers that the command cannot build. Go on in Python, with TRPO.load.",
        )
        widths = tuple(layer.out_features for layer in layers if isinstance(layer, nn.Linear))
        inherited |= {f"{role}_layers": widths, f"{role}_activation": names.pop()}
    inherited |= {"use_sde": earlier.use_sde, "normalize_observations": earlier.acting.normaliser is not None}
    given, recipe = config.given(), earlier.recipe
    inherited["gradient"] = recipe.gradient
    if recipe.gradient == "pathwise":
        inherited |= {"critic_layers": recipe.critic_layers, "critic_activation": recipe.critic_activation}
    for name in ("gradient", "actor_layers", "actor_activation", "use_sde", "normalize_observations"):
        wanted, saved = given.get(name, inherited[name]), inherited[name]
        require(wanted == saved, f"{name} is {wanted}, but the weights of {config.init_from} need {saved}.")
    return TrainConfig.parse({**config.model_dump(exclude_unset=True), **inherited, **given})


def hand_over(earlier: Agent, agent: Agent, keeps_noise: bool) -> None:
    require_same_shapes(earlier, agent)
    state, saved = agent.state_dict(), earlier.state_dict()

    def shapes(own: dict[str, Any], of_critic: bool) -> dict[str, Any]:
        return {name: part.shape for name, part in own["policy"].items() if ("value_net" in name) == of_critic}

    require(
        shapes(state, False) == shapes(saved, False) and earlier.policy.squash_output == agent.policy.squash_output,
        "The saved policy has a network that the command cannot build. Go on in Python, with TRPO.load.",
    )
    names = shapes(state, False).keys() - (() if keeps_noise else ("log_std",))
    if shapes(state, True) == shapes(saved, True):
        names |= shapes(state, True).keys()
        state |= {"returns": saved["returns"], "horizon": saved["horizon"]}  # the units of its values
    if state["critic"] and earlier.recipe.critic_layers == agent.recipe.critic_layers:
        state["critic"] = {**saved["critic"], "replayed": 0}
    agent.load_state_dict({**state, "policy": state["policy"] | {name: saved["policy"][name] for name in names}})
