"""A policy from the user's class or name, their arguments, and the recipe."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common import policies
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor, NatureCNN
from stable_baselines3.common.utils import FloatSchedule
from torch import nn

from curvrl.agents.models.optimizers import Adam, ProviderOptimizer
from curvrl.agents.policy import normaliser
from curvrl.agents.policy.plain import STOCK_EXTRACTORS, has_numpy_form
from curvrl.agents.policy.policy import Policy
from curvrl.agents.policy.predicting import predict
from curvrl.agents.policy.q_policy import CriticShape, QPolicy
from curvrl.agents.policy.spaces import fits_cnn, has_images, name_of, network_actions, network_observations
from curvrl.agents.policy.structured import Remembering, StructuredPolicy
from curvrl.agents.recipe.rules import Task
from curvrl.agents.recipe.settings import Recipe
from curvrl.envs.pool.spaces import ActionParts, leaves
from curvrl.errors import require, require_choice
from curvrl.providers import Provider, make_provider

ALIASES: dict[str, type[policies.BasePolicy]] = {
    "MlpPolicy": policies.ActorCriticPolicy,
    "CnnPolicy": policies.ActorCriticCnnPolicy,
    "MultiInputPolicy": policies.MultiInputActorCriticPolicy,
}
ACTIVATIONS = {kind.__name__.lower(): kind for kind in (nn.Tanh, nn.ReLU, nn.ELU, nn.GELU, nn.SiLU, nn.LeakyReLU)}
#: The policy argument that each of these settings becomes.
_ARGUMENTS = {
    **dict.fromkeys(("actor_layers", "critic_layers"), "net_arch"),
    **{"actor_activation": "activation_fn", "log_std_init": "log_std_init", "critic_weight_decay": "optimizer_kwargs"},
}
_MEMORY = 64


@dataclass(frozen=True)
class Blueprint:
    """The user's `arguments` win over the recipe, and so does a class with a constructor of its own."""

    kind: Any
    arguments: dict[str, Any]
    observations: spaces.Space
    actions: spaces.Space
    critic_heads: Mapping[str, int] = field(default_factory=dict)

    @staticmethod
    def of(
        policy: Any, arguments: dict[str, Any], memory: int, observations: spaces.Space, actions: spaces.Space
    ) -> "Blueprint":
        """SB3's own classes and their names stand for whichever of them fits the space."""
        if getattr(policy, "__module__", "").startswith("sb3_contrib.common.recurrent"):
            policy = {"Cnn": "Cnn", "Mul": "MultiInput"}.get(
                policy.__name__.replace("RecurrentActorCritic", "")[:3], "Mlp"
            ) + "LstmPolicy"
        if isinstance(policy, str):
            require_choice("policy", policy, [*ALIASES, *(name.replace("Policy", "LstmPolicy") for name in ALIASES)])
            if "Lstm" in policy:  # whose cell is one GRU, from which the critic learns too
                ignored = ("shared_lstm", "enable_critic_lstm", "lstm_kwargs")
                arguments = {"lstm_hidden_size": memory or _MEMORY} | {
                    k: v for k, v in arguments.items() if k not in ignored
                }
                require(arguments.pop("n_lstm_layers", 1) == 1, "The memory has one layer. Raise lstm_hidden_size.")
            policy = ALIASES[policy.replace("Lstm", "")]
        require(
            isinstance(policy, type)
            and issubclass(policy, policies.ActorCriticPolicy)
            and not hasattr(policy, "_process_sequence"),
            f"{getattr(policy, '__name__', policy)} is no ActorCriticPolicy of SB3's. Use MlpPolicy, or for a memory "
            "MlpLstmPolicy. They fit any space, and obey an environment's action_masks().",
        )
        if policy in ALIASES.values():
            is_cnn = policy is not ALIASES["MlpPolicy"] and fits_cnn(observations)
            is_cnn |= policy is ALIASES["CnnPolicy"] and (
                arguments.get("normalize_images") is False or "features_extractor_class" in arguments
            )
            policy = ALIASES[
                "MultiInputPolicy" if leaves(observations)[0][0] else "CnnPolicy" if is_cnn else "MlpPolicy"
            ]
        arguments = {"lstm_hidden_size": memory} | arguments if memory else arguments
        return Blueprint(policy, arguments, observations, actions)

    @property
    def is_stock(self) -> bool:
        return any(self.kind.__init__ is stock.__init__ for stock in ALIASES.values())

    @property
    def extractor(self) -> Any:
        default = inspect.signature(self.kind).parameters.get("features_extractor_class")
        return self.arguments.get("features_extractor_class", getattr(default, "default", FlattenExtractor))

    def task(self, has_goals: bool, has_own_buffer: bool) -> Task:
        parts = ActionParts(self.actions)
        flat = network_observations(self.observations, True)
        lacks = {
            "images": has_images(flat),
            "a policy class or an extractor of your own": self.kind not in ALIASES.values()
            or self.extractor not in STOCK_EXTRACTORS,
            "an activation of your own": not has_numpy_form(self.arguments.get("activation_fn", nn.ReLU)),
            "a policy with a memory": self.arguments.get("lstm_hidden_size"),
            "actions other than quantities alone or one choice": parts.size > parts.n_continuous
            and (parts.n_binary or parts.size > 1),
        }
        free = parts.n_logits - len(parts.counts) + parts.n_binary
        score_only = "rollout_buffer_class" if has_own_buffer else None
        inputs = sum(spaces.flatdim(part) for _, part in leaves(self.observations) if isinstance(part, spaces.Box))
        why_no_q = next((name for name, is_so in lacks.items() if is_so), None)
        return Task(parts.n_continuous, free, self.extractor is NatureCNN, has_goals, why_no_q, score_only, inputs)

    def overrides(self, given: dict[str, Any]) -> dict[str, Any]:
        """The settings that the user's policy decides."""
        for name in given.keys() & _ARGUMENTS.keys():
            argument = _ARGUMENTS[name]
            require(argument not in self.arguments, f"{name} and policy_kwargs' {argument} say the same. Give one.")
            require(self.is_stock, f"{self.kind.__name__} has its own constructor, so give {name} in policy_kwargs.")
        found: dict[str, Any] = {}
        if "critic_activation" not in given and ("activation_fn" in self.arguments or not self.is_stock):
            found["critic_activation"] = None
        if "optimizer_class" in self.arguments or not self.is_stock:
            require("critic_provider" not in given, "This policy has its own optimizer. Leave critic_provider out.")
            found["critic_provider"] = None
        elif "optimizer_kwargs" in self.arguments:  # which are those of torch's Adam
            require("critic_provider" not in given, "A provider takes critic_provider_options, not optimizer_kwargs.")
            found["critic_provider"] = None
        return found

    def build(
        self, recipe: Recipe, log_std_init: float, device: torch.device, critic_provider: Provider | None = None
    ) -> Policy:
        parts = ActionParts(self.actions)
        kind = self.kind
        require(not recipe.use_sde or parts.n_continuous == parts.size, "use_sde needs continuous actions.")
        arguments = self._ours(recipe, log_std_init) | self.arguments if self.is_stock else dict(self.arguments)
        if isinstance(layers := arguments.get("net_arch"), dict) and self.is_stock:
            arguments["net_arch"] = _actor_and_critic_layers(layers)
        if recipe.critic_provider:
            provider = critic_provider or make_provider(recipe.critic_provider, recipe.critic_provider_options)
            arguments["optimizer_class"] = ProviderOptimizer
            arguments["optimizer_kwargs"] = {"provider": provider, "weight_decay": recipe.critic_weight_decay}
        if recipe.critic_only:
            arguments["share_features_extractor"] = False
        if recipe.gradient == "pathwise":
            kind = QPolicy
            arguments |= self._off_policy_arguments(recipe, arguments)
        elif parts.is_mixed or "lstm_hidden_size" in arguments:
            require(kind in ALIASES.values(), "Mixed actions and a memory need one of the policies that have a name.")
            kind = StructuredPolicy
            arguments |= {"mixed": parts if parts.is_mixed else None, "features_extractor_class": self.extractor}
        flat = network_observations(self.observations, self.extractor in STOCK_EXTRACTORS), network_actions(parts)
        rate = recipe.learning_rate if callable(recipe.learning_rate) else FloatSchedule(recipe.learning_rate or 0)
        network = kind(*flat, rate, use_sde=recipe.use_sde, **arguments)
        policy = Policy(network, self.observations, self.actions, recipe.scale_actions, recipe.critic_only)
        _finish(policy, recipe)
        return Policy(network.to(device), self.observations, self.actions, recipe.scale_actions, recipe.critic_only)

    def _off_policy_arguments(self, recipe: Recipe, arguments: dict[str, Any]) -> dict[str, Any]:
        layers = _actor_and_critic_layers(arguments["net_arch"])
        shape = CriticShape(
            layers=layers["vf"],
            activation=ACTIVATIONS.get(recipe.critic_activation or "", arguments["activation_fn"]),
            count=recipe.n_critics or 2,
            has_dynamics=recipe.dynamics_coef > 0,
            has_novelty=bool(recipe.novelty_coef),
            other_heads=self.critic_heads,
        )
        return {
            "net_arch": {"pi": layers["pi"], "vf": []},
            "critic_shape": shape,
            "features_extractor_class": self.extractor,
        }

    def _ours(self, recipe: Recipe, log_std_init: float) -> dict[str, Any]:
        ours = {
            "net_arch": {"pi": list(recipe.actor_layers or ()), "vf": list(recipe.critic_layers or ())},
            "activation_fn": ACTIVATIONS[recipe.actor_activation],
            "log_std_init": log_std_init,
        }
        if "optimizer_class" in self.arguments:
            return ours
        options = {"eps": 1e-5} if recipe.gradient == "score" else {"decoupled_weight_decay": True}  # SB3's eps
        return ours | {
            "optimizer_class": Adam,
            "optimizer_kwargs": options | {"weight_decay": recipe.critic_weight_decay},
        }


def _actor_and_critic_layers(net_arch: Any) -> dict[str, Any]:
    """SB3's `net_arch` in any of its forms. SAC calls the critic `qf`, and PPO `vf`."""
    if isinstance(net_arch, list) and net_arch and isinstance(net_arch[0], dict):  # as before SB3 1.8
        net_arch = net_arch[0]
    if not isinstance(net_arch, dict):
        layers = [64, 64] if net_arch is None else net_arch
        return {"pi": layers, "vf": layers}
    for key in net_arch:
        require_choice("key of net_arch", key, ("pi", "vf", "qf"))
    require(not {"vf", "qf"} <= net_arch.keys(), "net_arch's vf and qf both name the critic's layers. Give one.")
    return {"pi": net_arch.get("pi", []), "vf": net_arch.get("vf", net_arch.get("qf", []))}


@torch.no_grad()
def _finish(policy: Policy, recipe: Recipe) -> None:
    """What SB3's constructor has no argument for."""
    network: Any = policy.network
    policy.head  # noqa: B018  # refuses a distribution whose Fisher matrix is unknown
    if recipe.critic_activation and recipe.gradient == "score":
        set_critic_activation(network, recipe.critic_activation)
    if recipe.critic_only:
        names = [name_of(path[:depth]) for path, _ in policy.encoder.leaves for depth in range(1, len(path) + 1)]
        for key in recipe.critic_only:
            require_choice("key of the observation in critic_only", key, names)
        require(not all(policy.is_hidden), "critic_only leaves the actor nothing to see.")
        hidden = [key for key, own in zip(network.observation_space, policy.is_hidden, strict=True) if own]
        network.pi_features_extractor.register_forward_pre_hook(partial(normaliser.blank_input, hidden))
    # An extractor of the user's may need the very numbers that the environment gives, such as ids or pixels.
    is_stock = type(network.pi_features_extractor) in STOCK_EXTRACTORS
    if is_stock if recipe.normalize_observations is None else recipe.normalize_observations:
        normaliser.attach(network)
    parts = policy.parts
    scale = policy.action_scale
    last = network.action_net
    if scale is not None:
        last.weight[: len(scale)] *= scale[:, None]
        last.bias[: len(scale)] *= scale
        network.log_std += scale.log() if network.log_std.shape[-1] == len(scale) else scale.log().mean()
    if recipe.scale_actions and type(last) is nn.Linear and not network.squash_output:
        last.bias[: parts.n_continuous] += torch.tensor(parts.high / 2 + parts.low / 2)
    if (network.observation_space, network.action_space) != (
        policy.observation_space,
        policy.action_space,
    ) or policy.state_size:
        network.predict = partial(predict, policy)


def set_critic_activation(network: Any, name: str | None) -> None:
    """With None, the actor's. SB3 has one argument for both networks."""
    if type(networks := network.mlp_extractor) not in (MlpExtractor, Remembering):
        return
    of_actor = getattr(network.activation_fn, "of_actor", network.activation_fn)
    of_critic = ACTIVATIONS[name] if name else of_actor
    for position in range(1, len(networks.value_net), 2):
        networks.value_net[position] = of_critic()
    depth = len(networks.policy_net) // 2
    network.activation_fn = of_actor if of_critic is of_actor else TwoActivations(of_actor, depth, of_critic)


@dataclass
class TwoActivations:
    """How SB3 rebuilds, from a file of `policy.save`, which holds this name: the actor, then the critic."""

    of_actor: Any
    left: int
    of_critic: Any

    def __call__(self) -> nn.Module:
        self.left -= 1
        return (self.of_actor if self.left >= 0 else self.of_critic)()
