"""The way from a raw observation to an action in the environment's units, and how it is built from a recipe."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import policies
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from curvrl.agents import normaliser
from curvrl.agents.adam import Adam
from curvrl.agents.heads import Categorical, Head, StateNoise, head_for, masked
from curvrl.agents.recipe import Recipe
from curvrl.agents.support import each_part, from_zero, parts
from curvrl.envs.pool.actor import LOG_STD_MIDDLE, LOG_STD_REACH
from curvrl.envs.worlds.batches import each
from curvrl.errors import require

ALIASES: dict[str, type[policies.BasePolicy]] = {
    "MlpPolicy": policies.ActorCriticPolicy,
    "CnnPolicy": policies.ActorCriticCnnPolicy,
    "MultiInputPolicy": policies.MultiInputActorCriticPolicy,
}
ACTIVATIONS = {kind.__name__.lower(): kind for kind in (nn.Tanh, nn.ReLU, nn.ELU, nn.GELU, nn.SiLU, nn.LeakyReLU)}


@dataclass(frozen=True)
class Policy:
    """
    Attributes:
        network: SB3's policy, with our normaliser inside. It counts choices from 0, and gives a Box's own units.
        outer: the user's normaliser, around the environment.
    """

    network: policies.ActorCriticPolicy
    observation_space: spaces.Space
    action_space: spaces.Space
    scale_actions: bool
    outer: VecNormalize | None = None

    @cached_property
    def head(self) -> Head:
        return head_for(self.network.action_dist)

    @property
    def normaliser(self) -> normaliser.Normaliser | None:
        own = getattr(self.network.pi_features_extractor, "normaliser", None)
        return own if isinstance(own, normaliser.Normaliser) else None

    @cached_property
    def action_scale(self) -> Tensor | None:
        """Half of each action's range, where the update has to allow for it."""
        space = self.action_space
        if not (self.scale_actions and isinstance(space, spaces.Box)) or self.network.squash_output:
            return None
        half = torch.tensor((space.high / 2 - space.low / 2).ravel(), dtype=torch.float32, device=self.network.device)
        is_plain = type(self.network.action_net) is nn.Linear
        return half.where(half > 0, 1) if is_plain and (half != 1).any() else None

    @torch.no_grad()
    def lower_first_noise(self, amount: float) -> float:
        """Unless the noise has been set to something else since. Returns the `log_std_init` that then holds."""
        network, offset = self.network, 0 if self.action_scale is None else self.action_scale.log()
        if torch.equal(network.log_std, torch.full_like(network.log_std, network.log_std_init) + offset):
            network.log_std_init -= amount
            network.log_std.fill_(network.log_std_init).add_(offset)
        return network.log_std_init

    def weight_size(self) -> float:
        return sum(float(own.detach().double().square().sum()) for own in self.network.parameters() if own.ndim > 1)

    def spare_trained_weights(self, first_size: float) -> None:
        """Weights that were trained on raw observations, as by cloning, would be ruined by the first statistics."""
        if (own := self.normaliser) and own.count < 1 and not math.isclose(self.weight_size(), first_size):
            own.load_state_dict(own.pass_through())

    def seen(self, raw: Any) -> Any:
        """Raw observations as the agent is shown them now."""
        return raw if self.outer is None else self.outer.normalize_obs(raw)

    def inputs(self, seen: Any) -> PyTorchObs:
        """A batch for the network."""
        return each(lambda part: torch.as_tensor(part, device=self.network.device), self._from_zero(seen))

    def in_units(self, sampled: np.ndarray) -> np.ndarray:
        """What the environment gets for a batch of the network's actions."""
        space = self.action_space
        sampled = sampled.reshape(-1, *space.shape or ())
        if not isinstance(space, spaces.Box):
            return sampled + getattr(space, "start", 0)
        if self.network.squash_output:
            sampled = self.network.unscale_action(sampled)
        return sampled.clip(space.low, space.high)

    def evaluate(self, inputs: PyTorchObs, actions: Tensor, masks: Tensor | None) -> tuple[Tensor, Tensor]:
        """The values, and the log-probabilities of `actions`, which have a row for each sample."""
        if masks is not None:
            return self.network.predict_values(inputs), self.head.log_prob(self._logits(inputs, masks), actions)
        is_one_choice = isinstance(self.action_space, spaces.Discrete)
        return self.network.evaluate_actions(inputs, actions.flatten() if is_one_choice else actions)[:2]

    def choose(self, inputs: PyTorchObs, masks: Tensor, deterministic: bool = False) -> Tensor:
        """Actions that `masks` allow."""
        assert isinstance(self.head, Categorical)
        return self.head.choose(self._logits(inputs, masks), deterministic)

    def masks(self, given: Any, count: int) -> Tensor:
        """The user's masks for `count` observations, checked."""
        require(isinstance(self.head, Categorical), "Action masks need a Discrete or MultiDiscrete action space.")
        assert isinstance(self.head, Categorical)
        masks, sizes = torch.as_tensor(np.asarray(given, bool), device=self.network.device), self.head.sizes
        require(
            masks.numel() == count * sum(sizes),
            f"action_masks must have {sum(sizes)} entries for each observation, but has {masks.numel() / count:g}.",
        )
        masks = masks.reshape(count, -1)
        require(all(part.any(-1).all() for part in masks.split(sizes, -1)), "action_masks allows no action at all.")
        return masks

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Any]:
        network = self.network
        if action_masks is None:
            plain = getattr(network, "_orig_mod", network)  # torch.compile's wrapper has no such method in its class
            actions, state = type(plain).predict(
                plain, self._from_zero(observation), state, episode_start, deterministic
            )
        else:
            network.set_training_mode(False)
            inputs, is_batch = network.obs_to_tensor(self._from_zero(observation))
            with torch.no_grad():
                chosen = self.choose(inputs, self.masks(action_masks, sample_count(inputs)), deterministic)
            actions = chosen.numpy(force=True).reshape((-1,) * is_batch + (self.action_space.shape or ()))
        start = getattr(self.action_space, "start", 0)
        return actions + start if np.any(start) else actions, state

    def _logits(self, inputs: PyTorchObs, masks: Tensor) -> tuple[Tensor, ...]:
        return masked(self.head.outputs(self.network.get_distribution(inputs)), masks)

    def _from_zero(self, observations: Any) -> Any:
        def shifted(values: Any, space: spaces.Space) -> Any:
            return np.asarray(values) - start if np.any(start := getattr(space, "start", 0)) else values

        if isinstance(observations, dict) and isinstance(self.observation_space, spaces.Dict):
            return {key: shifted(values, self.observation_space[key]) for key, values in observations.items()}
        return shifted(observations, self.observation_space)


def weight_shapes(state: dict[str, Tensor]) -> dict[str, torch.Size]:
    """Without the statistics, which a policy can do without."""
    return {name: part.shape for name, part in state.items() if ".normaliser." not in name}


def sample_count(observations: Any) -> int:
    return len(next(iter(observations.values())) if isinstance(observations, dict) else observations)


def has_stock_constructor(kind: Any) -> bool:
    return any(kind.__init__ is stock.__init__ for stock in ALIASES.values())


def build_network(
    kind: Any,
    arguments: dict[str, Any],
    recipe: Recipe,
    observations: spaces.Space,
    actions: spaces.Space,
    rate: Schedule,
) -> policies.ActorCriticPolicy:
    """The user's `arguments` win over the recipe, and so does a policy class with a constructor of its own."""
    is_pathwise = recipe.gradient == "pathwise"
    ours: dict[str, Any] = {
        "net_arch": {
            "pi": list(recipe.actor_layers or ()),
            "vf": [] if is_pathwise else list(recipe.critic_layers or ()),
        },
        "activation_fn": ACTIVATIONS[recipe.actor_activation],
        "log_std_init": recipe.log_std_init,
    }
    if recipe.critic_weight_decay or "optimizer_class" not in arguments:
        ours["optimizer_class"] = Adam
        ours["optimizer_kwargs"] = {"eps": 1e-5, "weight_decay": recipe.critic_weight_decay}  # SB3's eps
    arguments = ours | arguments if has_stock_constructor(kind) else arguments
    network = kind(each_part(from_zero, observations), from_zero(actions), rate, use_sde=recipe.use_sde, **arguments)
    if is_pathwise:
        _give_state_noise(network)
    policy = Policy(network, observations, actions, recipe.scale_actions)
    head_for(network.action_dist)  # refuses one whose Fisher matrix is unknown

    if recipe.critic_activation:
        set_critic_activation(network, recipe.critic_activation)
    # An extractor of the user's may need the very numbers that the environment gives, such as ids or pixels.
    is_stock = type(network.pi_features_extractor) in (FlattenExtractor, CombinedExtractor)
    if is_stock if recipe.normalize_observations is None else recipe.normalize_observations:
        normaliser.attach(network)
    if recipe.scale_actions and isinstance(actions, spaces.Box) and not network.squash_output:
        _start_in_units(network, actions, policy.action_scale)
    if any(np.any(getattr(space, "start", 0)) for space in (actions, *parts(observations))):
        network.predict = policy.predict
    if type(network.optimizer) in (Adam, torch.optim.Adam):
        for group in network.optimizer.param_groups:
            if group["fused"] is None and group["foreach"] is None:
                group["fused"] = True
    return network


def set_critic_activation(network: Any, name: str | None) -> None:
    """With None, the actor's. SB3 has one argument for both networks."""
    if type(networks := network.mlp_extractor) is not MlpExtractor:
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


@torch.no_grad()
def _give_state_noise(network: Any) -> None:
    means, count = network.action_net, network.action_net.out_features
    first = (network.log_std_init - LOG_STD_MIDDLE) / LOG_STD_REACH
    require(
        abs(first) < 1, f"With the pathwise gradient, log_std_init must be within {LOG_STD_REACH} of {LOG_STD_MIDDLE}."
    )
    network.action_net = both = nn.Linear(means.in_features, 2 * count)
    both.weight.copy_(torch.cat([means.weight, torch.zeros_like(means.weight)]))
    both.bias.copy_(torch.cat([means.bias, torch.full((count,), LOG_STD_REACH * math.atanh(first))]))
    network.action_dist, network._squash_output, network.log_std = StateNoise(count), True, None


@torch.no_grad()
def _start_in_units(network: Any, actions: spaces.Box, scale: Tensor | None) -> None:
    if scale is not None:
        network.action_net.weight.mul_(scale[:, None])
        network.action_net.bias.mul_(scale)
        network.log_std.add_(scale.log() if network.log_std.shape[-1] == len(scale) else scale.log().mean())
    if type(network.action_net) is nn.Linear:
        network.action_net.bias.add_(torch.tensor((actions.high / 2 + actions.low / 2).ravel()))
