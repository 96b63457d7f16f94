"""Builds a policy from the user's class or name, their `policy_kwargs`, and the recipe."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common import policies
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor, NatureCNN
from stable_baselines3.common.utils import FloatSchedule
from torch import nn

from curvrl.agents.models.encoders import ConvolutionalExtractor
from curvrl.agents.models.images import ImageShape
from curvrl.agents.models.optimizers import Adam, ProviderOptimizer
from curvrl.agents.policy import normaliser
from curvrl.agents.policy.policy import Policy
from curvrl.agents.policy.predicting import predict
from curvrl.agents.policy.q_policy import CriticShape, QPolicy
from curvrl.agents.policy.spaces import (
    STOCK_EXTRACTORS,
    fits_cnn,
    has_grids,
    name_of,
    network_actions,
    network_observations,
)
from curvrl.agents.policy.structured import RecurrentBody, StructuredPolicy
from curvrl.agents.recipe.rules import Task
from curvrl.agents.recipe.settings import Recipe
from curvrl.common.devices import one_torch_thread, require_usable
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
_POLICY_ARGUMENTS = {
    **dict.fromkeys(("actor_layers", "critic_layers"), "net_arch"),
    **{"actor_activation": "activation_fn", "log_std_init": "log_std_init", "critic_weight_decay": "optimizer_kwargs"},
}
_DEFAULT_HIDDEN_SIZE = 64


@dataclass(frozen=True)
class Blueprint:
    """A policy's class, arguments and spaces, from which `build` makes it.

    The user's `arguments` override the recipe, and so does a class with a constructor of its own.

    Attributes:
        convolutions: whether the off-policy learner would give the images curvrl's CNNs.
    """

    kind: Any
    arguments: dict[str, Any]
    observations: spaces.Space
    actions: spaces.Space
    convolutions: bool
    critic_heads: Mapping[str, int] = field(default_factory=dict)

    @staticmethod
    def of(
        policy: Any,
        arguments: dict[str, Any],
        memory: int,
        convolutions: bool | None,
        observations: spaces.Space,
        actions: spaces.Space,
    ) -> "Blueprint":
        """Resolve a policy's name or class. SB3's classes and their names stand for whichever fits the space."""
        if getattr(policy, "__module__", "").startswith("sb3_contrib.common.recurrent"):
            prefix = policy.__name__.replace("RecurrentActorCritic", "")[:3]
            policy = {"Cnn": "CnnLstmPolicy", "Mul": "MultiInputLstmPolicy"}.get(prefix, "MlpLstmPolicy")
        if isinstance(policy, str):
            require_choice("policy", policy, [*ALIASES, *(name.replace("Policy", "LstmPolicy") for name in ALIASES)])
            if "Lstm" in policy:  # the cell is really one GRU, whose hidden state the critic also reads
                ignored = ("shared_lstm", "enable_critic_lstm", "lstm_kwargs")
                arguments = {name: value for name, value in arguments.items() if name not in ignored}
                arguments = {"lstm_hidden_size": memory or _DEFAULT_HIDDEN_SIZE} | arguments
                require(arguments.pop("n_lstm_layers", 1) == 1, "The GRU has one layer. Raise lstm_hidden_size.")
            policy = ALIASES[policy.replace("Lstm", "")]
        require(
            isinstance(policy, type)
            and issubclass(policy, policies.ActorCriticPolicy)
            and not hasattr(policy, "_process_sequence"),
            f"{getattr(policy, '__name__', policy)} is no ActorCriticPolicy of SB3's. Use MlpPolicy, or "
            "MlpLstmPolicy for a recurrent policy. They fit any space, and obey an environment's action_masks().",
        )
        is_nested = bool(leaves(observations)[0][0])  # the first leaf's path is not empty
        has_stock_extractor = policy in ALIASES.values() and "features_extractor_class" not in arguments
        if convolutions is None:
            wants_cnn = is_nested or policy is not ALIASES["MlpPolicy"]
            convolutions = has_stock_extractor and wants_cnn and has_grids(observations)
        elif convolutions:
            require(has_stock_extractor, "This policy has its own features extractor. Leave convolutions out.")
            require(has_grids(observations), f"convolutions needs a grid or a frame, but the space is {observations}.")
        if policy in ALIASES.values():
            is_cnn = policy is not ALIASES["MlpPolicy"] and fits_cnn(observations)
            is_cnn |= policy is ALIASES["CnnPolicy"] and (
                arguments.get("normalize_images") is False or "features_extractor_class" in arguments
            )
            flat_alias = "CnnPolicy" if is_cnn else "MlpPolicy"
            policy = ALIASES["MultiInputPolicy" if is_nested else flat_alias]
        arguments = {"lstm_hidden_size": memory} | arguments if memory else arguments
        return Blueprint(policy, arguments, observations, actions, convolutions)

    @property
    def is_stock(self) -> bool:
        """Whether the class has the constructor of one of SB3's policies."""
        return any(self.kind.__init__ is stock.__init__ for stock in ALIASES.values())

    @property
    def extractor(self) -> Any:
        default = inspect.signature(self.kind).parameters.get("features_extractor_class")
        return self.arguments.get("features_extractor_class", getattr(default, "default", FlattenExtractor))

    def task(self, has_goals: bool, has_own_buffer: bool) -> Task:
        """Describe the spaces and the policy to the recipe's rules."""
        parts = ActionParts(self.actions)
        boxes = [part for _, part in leaves(self.observations) if isinstance(part, spaces.Box)]
        return Task(
            n_continuous=parts.n_continuous,
            free_logits=parts.n_logits - len(parts.counts) + parts.n_binary,
            after_cnn=self.extractor is NatureCNN,
            has_goals=has_goals,
            why_not_off_policy=None if self.kind in ALIASES.values() else "a policy class of your own",
            score_only="rollout_buffer_class" if has_own_buffer else None,
            continuous_inputs=sum(map(spaces.flatdim, boxes)),
            encoder=self._encoder_kind(),
            is_recurrent=bool(self.arguments.get("lstm_hidden_size")),
        )

    def overrides(self, given: dict[str, Any]) -> dict[str, Any]:
        """The settings that the user's policy decides. Refuses `given` settings that conflict with it."""
        for name in given.keys() & _POLICY_ARGUMENTS.keys():
            argument = _POLICY_ARGUMENTS[name]
            require(argument not in self.arguments, f"{name} and policy_kwargs' {argument} say the same. Give one.")
            require(self.is_stock, f"{self.kind.__name__} has its own constructor, so give {name} in policy_kwargs.")
        settings: dict[str, Any] = {}
        if "critic_activation" not in given and ("activation_fn" in self.arguments or not self.is_stock):
            settings["critic_activation"] = None
        if "optimizer_class" in self.arguments or not self.is_stock:
            require("critic_provider" not in given, "This policy has its own optimizer. Leave critic_provider out.")
            settings["critic_provider"] = None
        elif "optimizer_kwargs" in self.arguments:  # which are those of torch's Adam
            require("critic_provider" not in given, "A provider takes critic_provider_options, not optimizer_kwargs.")
            settings["critic_provider"] = None
        return settings

    @one_torch_thread()  # the rounding of an orthogonal initialisation depends on the number of threads
    def build(
        self, recipe: Recipe, log_std_init: float, device: torch.device, critic_provider: Provider | None = None
    ) -> Policy:
        require_usable(device)
        parts = ActionParts(self.actions)
        policy_class = self.kind
        require(not recipe.use_sde or parts.n_continuous == parts.size, "use_sde needs continuous actions.")
        arguments = (
            self._recipe_arguments(recipe, log_std_init, device) | self.arguments
            if self.is_stock
            else dict(self.arguments)
        )
        if isinstance(layers := arguments.get("net_arch"), dict) and self.is_stock:
            arguments["net_arch"] = _actor_and_critic_layers(layers)
        if recipe.critic_provider:
            provider = critic_provider or make_provider(recipe.critic_provider, recipe.critic_provider_options)
            arguments["optimizer_class"] = ProviderOptimizer
            arguments["optimizer_kwargs"] = {"provider": provider, "weight_decay": recipe.critic_weight_decay}
        extractor = ConvolutionalExtractor if recipe.convolutions else self.extractor
        if recipe.convolutions:
            arguments |= self._convolution_arguments(recipe)
        if recipe.gradient == "pathwise":
            arguments |= self._off_policy_arguments(recipe, arguments)
        if recipe.critic_only:
            arguments["share_features_extractor"] = False
        if recipe.gradient == "pathwise" or parts.is_mixed or "lstm_hidden_size" in arguments:
            require(
                policy_class in ALIASES.values(), "Mixed actions and recurrence need a named policy, such as MlpPolicy."
            )
            policy_class = QPolicy if recipe.gradient == "pathwise" else StructuredPolicy
            arguments |= {"mixed": parts if parts.is_mixed else None, "features_extractor_class": extractor}
        network_spaces = network_observations(self.observations, extractor in STOCK_EXTRACTORS), network_actions(parts)
        lr_schedule = (
            recipe.learning_rate if callable(recipe.learning_rate) else FloatSchedule(recipe.learning_rate or 0)
        )
        network = policy_class(*network_spaces, lr_schedule, use_sde=recipe.use_sde, **arguments)
        policy = Policy(network, self.observations, self.actions, recipe.scale_actions, recipe.critic_only)
        _finish(policy, recipe)
        network.to(device)
        if network.use_sde:
            _redraw_noise(network)
            network.register_load_state_dict_post_hook(_redraw_noise)
        return Policy(network, self.observations, self.actions, recipe.scale_actions, recipe.critic_only)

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
            "share_features_extractor": True,  # only the critic's losses train one
        }

    def _convolution_arguments(self, recipe: Recipe) -> dict[str, Any]:
        """The features' number may be given as for SB3's `NatureCNN` or its `CombinedExtractor`."""
        given = dict(self.arguments.get("features_extractor_kwargs") or {})
        given.pop("normalized_image", None)
        for name in given:
            require_choice("key of features_extractor_kwargs", name, ("features_dim", "cnn_output_dim"))
        size = {"features_dim": max(given.values())} if given else {}
        return {
            "features_extractor_class": ConvolutionalExtractor,
            "features_extractor_kwargs": size | {"has_boards": recipe.board_convolutions},
            "normalize_images": False,  # the CNNs standardise them
        }

    def _encoder_kind(self) -> Any:
        shapes = [ImageShape.of_space(part) for _, part in leaves(self.observations)]
        if self.convolutions:
            return "frame" if any(shape and shape.is_frame for shape in shapes) else "grid"
        has_sb3_cnn = self.extractor is CombinedExtractor and any(
            fits_cnn(part) for _, part in leaves(self.observations)
        )
        return "custom" if has_sb3_cnn or self.extractor not in STOCK_EXTRACTORS else None

    def _recipe_arguments(self, recipe: Recipe, log_std_init: float, device: torch.device) -> dict[str, Any]:
        """The arguments of SB3's policy that follow from the recipe."""
        arguments = {
            "net_arch": {"pi": list(recipe.actor_layers or ()), "vf": list(recipe.critic_layers or ())},
            "activation_fn": ACTIVATIONS[recipe.actor_activation],
            "log_std_init": log_std_init,
        }
        if "optimizer_class" in self.arguments:
            return arguments
        options = {"eps": 1e-5} if recipe.gradient == "score" else {"decoupled_weight_decay": True}  # SB3's eps
        if device.type == "cpu":  # where torch would otherwise step one tensor at a time, at three times the cost
            options["fused"] = True
        return arguments | {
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
    """Apply what SB3's constructor has no argument for, such as the normaliser and the actions' scale."""
    network: Any = policy.network
    policy.head  # noqa: B018  # refuses a distribution whose Fisher matrix is unknown
    if recipe.critic_activation and recipe.gradient == "score":
        set_critic_activation(network, recipe.critic_activation)
    if recipe.critic_only:
        names = [name_of(path[:depth]) for path, _ in policy.encoder.leaves for depth in range(1, len(path) + 1)]
        for key in recipe.critic_only:
            require_choice("key of the observation in critic_only", key, names)
        require(not all(policy.interface.is_hidden), "critic_only leaves the actor nothing to see.")
        keys = zip(network.observation_space, policy.interface.is_hidden, strict=True)
        hidden = [key for key, is_hidden in keys if is_hidden]
        network.pi_features_extractor.register_forward_pre_hook(partial(normaliser.blank_input, hidden))
    # A custom extractor may need the exact numbers that the environment gives, such as ids or pixels.
    is_stock = type(network.pi_features_extractor) in (*STOCK_EXTRACTORS, ConvolutionalExtractor)
    normalises = is_stock if recipe.normalize_observations is None else recipe.normalize_observations
    if normalises:
        normaliser.attach(network)
    parts = policy.parts
    scale = policy.action_scale
    output_layer = network.action_net
    if scale is not None:
        output_layer.weight[: len(scale)] *= scale[:, None]
        output_layer.bias[: len(scale)] *= scale
        network.log_std += scale.log() if network.log_std.shape[-1] == len(scale) else scale.log().mean()
    if recipe.scale_actions and type(output_layer) is nn.Linear and not network.squash_output:
        output_layer.bias[: parts.n_continuous] += torch.tensor(parts.high / 2 + parts.low / 2)
    network_spaces = network.observation_space, network.action_space
    if network_spaces != (policy.observation_space, policy.action_space) or policy.state_size:
        network.predict = partial(predict, policy)


@torch.no_grad()
def _redraw_noise(network: Any, *_: Any) -> None:
    """Draw gSDE's exploration matrix anew. SB3 keeps it outside the weights, so it misses a new std or device."""
    network.reset_noise()


def set_critic_activation(network: Any, name: str | None) -> None:
    """Set the critic's activation, or with None use the actor's. SB3 has one argument for both networks."""
    if type(networks := network.mlp_extractor) not in (MlpExtractor, RecurrentBody):
        return
    actor_activation = getattr(network.activation_fn, "of_actor", network.activation_fn)
    critic_activation = ACTIVATIONS[name] if name else actor_activation
    for position in range(1, len(networks.value_net), 2):
        networks.value_net[position] = critic_activation()
    depth = len(networks.policy_net) // 2
    network.activation_fn = (
        actor_activation
        if critic_activation is actor_activation
        else TwoActivations(actor_activation, depth, critic_activation)
    )


@dataclass
class TwoActivations:
    """An `activation_fn` that makes the actor's activation for the first `left` calls, and then the critic's.

    SB3 calls it in that order to rebuild the networks. Files of `policy.save` refer to this class by name.
    """

    of_actor: Any
    left: int
    of_critic: Any

    def __call__(self) -> nn.Module:
        self.left -= 1
        return (self.of_actor if self.left >= 0 else self.of_critic)()
