"""A policy network, with all the conversions between it and the environment."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space, maybe_transpose
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from curvrl.agents.acting.interface import Interface
from curvrl.agents.models.encoders import ConvolutionalExtractor, EncoderInputs, StateEncoder
from curvrl.agents.models.in_parts import in_parts
from curvrl.agents.policy.heads import Head, head_for
from curvrl.agents.policy.live_actor import LiveActor
from curvrl.agents.policy.normaliser import Normaliser, keyed
from curvrl.agents.policy.plain import Plain, actor_layers, in_numpy, predicts_as_sb3, why_not_plain, why_not_separable
from curvrl.agents.policy.q_policy import QPolicy
from curvrl.agents.policy.structured import RecurrentBody
from curvrl.common.devices import one_torch_thread
from curvrl.curvature.base import Tensors
from curvrl.curvature.layout import Layout
from curvrl.dense.mlp import MLP, eager
from curvrl.dense.threads import second_thread
from curvrl.envs.pool.actor import Actor
from curvrl.envs.pool.spaces import DISCRETE_SPACES, ActionParts, Encoder, leaf, standardised
from curvrl.envs.worlds.batches import map_arrays
from curvrl.errors import require

_SMALL_POLICY = 100_000  # parameters, below which a second thread costs more than it gives


class Inputs(NamedTuple):
    """A batch for the actor, with a row for each sample. For a recurrent policy it is `(windows, time, ...)`.

    Attributes:
        state: the hidden state at the start of each window.
        starts: where in a window an episode starts.
        is_sample: False for padding, and for other entries that are no transitions.
    """

    observations: Any  # for a plain policy that is not recurrent, the standardised features
    masks: Tensor | None = None
    state: Tensor | None = None
    starts: Tensor | None = None
    is_sample: Tensor | None = None

    @property
    def size(self) -> int:
        return row_count(self.observations)

    def rows(self, rows: Tensor | slice) -> "Inputs":
        return Inputs._make(None if field is None else map_arrays(lambda part: part[rows], field) for field in self)


@dataclass(frozen=True)
class Policy:
    """Wraps SB3's policy. Facts about the network are cached, so make a new one if the network may have changed.

    Attributes:
        network: SB3's policy, on flat spaces and with our normaliser inside. Continuous actions are in the env's units.
        critic_only: the keys of the observation that the actor does not see.
        vec_normalize: the user's normaliser, which wraps the environment.
    """

    network: ActorCriticPolicy
    observation_space: spaces.Space
    action_space: spaces.Space
    scale_actions: bool
    critic_only: tuple[str, ...] = ()
    vec_normalize: VecNormalize | None = None

    @cached_property
    def head(self) -> Head:
        return head_for(self.network.action_dist)

    @cached_property
    def interface(self) -> Interface:
        return Interface(self.observation_space, self.action_space, self.critic_only, self.state_size)

    @cached_property
    def encoder(self) -> Encoder:
        return self.interface.encoder

    @cached_property
    def parts(self) -> ActionParts:
        return self.interface.parts

    @cached_property
    def why_not_plain(self) -> str | None:
        return why_not_plain(self.network)

    @cached_property
    def plain(self) -> Plain | None:
        return None if self.why_not_plain else Plain.of(self.network)

    @cached_property
    def why_not_separable(self) -> str | None:
        return why_not_separable(self.network)

    @cached_property
    def actor(self) -> MLP:
        """The actor's layers after the features extractor and any GRU."""
        require(
            not self.why_not_separable,
            f'The pathwise gradient needs a standard actor, but {self.why_not_separable}. Use gradient="score".',
        )
        return self.plain.actor if self.plain else MLP(*actor_layers(self.network))

    @cached_property
    def actor_layout(self) -> Layout:
        """The parameters of those layers, after any log std."""
        return Layout(self.network, [getattr(self.network, "log_std", None), *self.actor.parameters()])  # type: ignore[list-item]

    @cached_property
    def is_compiled(self) -> bool:
        """Whether the compiled kernels can run the whole actor."""
        return bool(self.plain and self.plain.actor.compiled and not self.state_size)

    @cached_property
    def state_encoder(self) -> StateEncoder:
        """The off-policy learner's encoder."""
        assert isinstance(self.network, QPolicy)
        return self.network.make_encoder(self.as_tensor(self._is_shown) if self.critic_only else None)

    @cached_property
    def normaliser(self) -> Normaliser | None:
        module = getattr(self.network.pi_features_extractor, "normaliser", None)
        return module if isinstance(module, Normaliser) else None

    @cached_property
    def state_size(self) -> int:
        """The size of the hidden state, or 0 if the policy is not recurrent."""
        return body.size if isinstance(body := self.network.mlp_extractor, RecurrentBody) else 0

    @cached_property
    def action_scale(self) -> Tensor | None:
        """Half of each continuous action's range, or None if the update need not allow for it."""
        half_range = self.parts.high / 2 - self.parts.low / 2
        output_layer = self.network.action_net
        if self.network.squash_output or not (
            self.scale_actions and type(output_layer) is nn.Linear and (half_range != 1).any()
        ):
            return None
        return torch.tensor(np.where(half_range > 0, half_range, 1), device=self.network.device)

    @property
    def lacks_statistics(self) -> bool:
        """Whether the policy standardises observations, and has seen none yet."""
        counts = [image.statistics.count for extractor in self._convolutional_extractors for image in extractor.images]
        return not all([*counts, *([self.normaliser.count] if self.normaliser else [])])

    def mean_log_std(self) -> float | None:
        """The mean log std, with the std in half ranges of the actions. None unless it is the same in every state."""
        log_std = getattr(self.network, "log_std", None)
        scale = self.action_scale
        if log_std is None or self.network.use_sde:
            return None
        return float((log_std.detach() - (0 if scale is None else scale.log())).mean())

    def in_env_units(self, rows: np.ndarray, log_probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert sampled actions and their log-probabilities to the units of the network's own `forward`."""
        if not (isinstance(self.network, QPolicy) and self.network.squash_output):
            return rows, log_probs
        return self.parts.unsquashed(rows), log_probs - np.log(np.maximum(self.parts.half_range, 1e-30)).sum()

    # From raw observations.

    def wrapped_obs(self, raw: Any) -> Any:
        """Raw observations after the user's VecNormalize, if any, with its current statistics."""
        return raw if self.vec_normalize is None else self.vec_normalize.normalize_obs(raw)

    def flat(self, obs: Any) -> Any:
        """Convert one observation or a batch to the network's observation space."""
        parts = {}
        for (path, space), (key, network_space) in zip(
            self.encoder.leaves, keyed(self.network.observation_space), strict=True
        ):
            values = np.asarray(leaf(obs, path))
            if is_image_space(network_space):
                values = maybe_transpose(values, network_space)
            elif space.shape != network_space.shape or (isinstance(space, DISCRETE_SPACES) and np.any(space.start)):
                values = values - getattr(space, "start", 0)
                values = values.reshape(values.shape[: values.ndim - len(space.shape)] + network_space.shape)
            parts[key] = values
        return parts.get(None, parts)

    def tensors(self, raw: Any) -> Any:
        """Raw observations as the tensors that the network takes."""
        return map_arrays(
            lambda part: torch.as_tensor(part, device=self.network.device), self.flat(self.wrapped_obs(raw))
        )

    def features(self, raw: Any) -> np.ndarray:
        """The standardised `(batch, features)` that a plain policy's critic gets from its extractor."""
        return standardised(self.encoder(raw), *self.statistics())

    def inputs(self, raw: Any, masks: np.ndarray | None = None) -> Inputs:
        """The batch for an actor that is not recurrent."""
        obs = self.as_tensor(self.for_actor(self.features(raw))) if self.plain else self.tensors(raw)
        return Inputs(obs, None if masks is None else torch.as_tensor(masks, device=self.network.device))

    def encoder_inputs(self, raw: Any, states: np.ndarray | None = None) -> EncoderInputs:
        """A batch for the `state_encoder`. Only a recurrent policy needs `states`."""
        obs = self.tensors(raw) if self.state_encoder.extraction else self.as_tensor(self.features(raw))
        return EncoderInputs(obs, self.as_tensor(states) if self.state_size and states is not None else None)

    def as_tensor(self, values: np.ndarray) -> Tensor:
        """An array as a tensor of the network's dtype, on its device."""
        return torch.as_tensor(values).to(next(self.network.action_net.parameters()))

    def for_actor(self, features: np.ndarray) -> np.ndarray:
        """The flattened observation's features, with zeros for those that only the critic may see."""
        return features * self._is_shown if self.critic_only else features

    def statistics(self) -> Any:
        """The encoded observation's mean, gain (1 / std) and clip, from the VecNormalize or else the normaliser."""
        if (wrapper := self.vec_normalize) is None or not wrapper.norm_obs:
            normaliser = self.normaliser
            tensors = (
                (normaliser.mean, normaliser.gain(), normaliser.clip)
                if normaliser
                else map(torch.tensor, (0, 1, np.inf))
            )
            return tuple(part.numpy(force=True).astype(np.float32) for part in tensors)
        columns = []
        for (path, _), size in zip(self.encoder.leaves, self.encoder.sizes, strict=True):
            rms = wrapper.obs_rms.get(path[0]) if isinstance(wrapper.obs_rms, dict) else wrapper.obs_rms
            values = (rms.mean, (rms.var + wrapper.epsilon) ** -0.5, wrapper.clip_obs) if rms else (0, 1, np.inf)
            columns.append([np.resize(value, size) for value in values])
        return tuple(np.hstack(columns, dtype=np.float32))

    def observe(self, raw: Any) -> None:
        """Update the observation statistics with a batch of raw observations."""
        for extractor in self._convolutional_extractors:
            extractor.observe(self.tensors(raw))
        if (normaliser := self.normaliser) is None:
            return
        if self.plain:
            return normaliser.update(self.encoder(raw))
        flat = self.flat(raw)
        columns = []
        for key, space in keyed(self.network.observation_space):
            if key in normaliser.sizes:  # SB3 divides images before they reach the normaliser
                unit = 255 if self.network.normalize_images and is_image_space(space) else 1
                columns.append(Encoder(space)(flat if key is None else flat[key]) / unit)
        normaliser.update(np.hstack(columns))

    def compensate_statistics(self, earlier: Any) -> None:
        """Rewrite a plain actor's input weights, so that it acts as it did under the `earlier` statistics."""
        assert self.plain is not None
        mean, gain, _ = self.statistics()
        old_mean, old_gain, _ = earlier
        if not gain.ndim:  # nothing is normalised
            return
        old_gain = self.for_actor(old_gain)
        gain = self.for_actor(gain)
        ratio = self.as_tensor(np.divide(old_gain, gain, np.ones_like(gain), where=gain > 0))
        shift = self.as_tensor((mean - old_mean) * old_gain)
        layers: list[Any] = [self.plain.actor[0]]
        if self.state_size:
            layers.append(self.network.mlp_extractor.of_features)
        for layer in layers:
            if layer.weight.requires_grad:
                layer.bias.data += layer.weight.data[:, : len(gain)] @ shift
                layer.weight.data[:, : len(gain)] *= ratio

    # The networks.

    def from_hidden_state(self, state: Any, starts: Tensor | None = None) -> AbstractContextManager[list[Any]]:
        """A context in which the network starts from this hidden state. It yields a list that ends with the next."""
        if not isinstance(body := self.network.mlp_extractor, RecurrentBody):
            return nullcontext([state])
        return body.from_hidden_state(torch.as_tensor(state, device=self.network.device), starts)

    def may_move_actor(self, weights: Sequence[Tensor]) -> bool:
        """Whether any of these weights may be the actor's. Only a plain actor's are known for sure."""
        if not self.plain or self.state_size:
            return bool(weights)
        return not {*map(id, weights)}.isdisjoint(map(id, self.plain.actor.parameters()))

    @contextmanager
    def best_thread_count(self) -> Iterator[None]:
        """A context in which torch has one thread, unless the network is large enough to gain from more.

        Where torch gives up its threads, the compiled kernels get a second one.
        """
        n_parameters = sum(parameter.numel() for parameter in self.network.parameters())
        if n_parameters >= _SMALL_POLICY and not self.is_compiled:
            yield
            return
        with second_thread() if torch.get_num_threads() > 1 else nullcontext(), one_torch_thread():
            yield

    def actor_outputs(self, features: Tensor) -> Tensor:
        """The output of the off-policy actor's last layer, given the features that the critic sees."""
        return self.actor(self.state_encoder.for_actor(features))

    def outputs_from_features(self, inputs: Inputs) -> Tensors:
        """As `outputs`, where the observations are the features that the actor's layers read."""
        log_std = getattr(self.network, "log_std", None)
        with eager():
            outputs = self.actor(inputs.observations), *([] if log_std is None else [log_std])
        return self.head.masked(outputs, inputs.masks)

    def outputs(self, inputs: Inputs) -> Tensors:
        """The parameters of the action distribution, computed by torch and not by the compiled kernels."""
        observations, masks, state, starts, is_sample = inputs
        if self.plain and not self.state_size:
            return self.outputs_from_features(inputs)
        if is_sample is None:
            return self.head.masked(self.head.outputs(self._distribution(observations)), masks)
        with self.from_hidden_state(state, starts):
            outputs = self.head.outputs(self._distribution(map_arrays(lambda part: part.flatten(0, 1), observations)))
        sample_outputs = tuple(output[is_sample.flatten()] if output.ndim > 1 else output for output in outputs)
        return self.head.masked(sample_outputs, None if masks is None else masks[is_sample])

    @torch.no_grad()
    def values(self, raw: Any, states: np.ndarray) -> np.ndarray:
        """The critic's `(batch,)` values of raw observations with their hidden states."""
        if self.plain and self.plain.value:
            return self.plain.value(self.as_tensor(self.critic_inputs(raw, states))).numpy(force=True)[:, 0]
        has_own_forward = type(self.network).forward not in (ActorCriticPolicy.forward, QPolicy.forward)
        # SB3 gets values from `forward`, which also samples actions, so a custom one runs on a forked random state.
        device = self.network.device
        gpus = [] if device.type == "cpu" else [device]

        def predict(inputs: Any, hidden_states: np.ndarray) -> Tensor:
            with self.from_hidden_state(hidden_states):
                return self.network(inputs)[1] if has_own_forward else self.network.predict_values(inputs)

        with torch.random.fork_rng(gpus, enabled=has_own_forward, device_type=device.type):
            return in_parts(predict, self.tensors(raw), states).numpy(force=True).ravel()

    def critic_inputs(self, raw: Any, states: np.ndarray) -> np.ndarray:
        return np.hstack([self.features(raw), states]) if self.state_size else self.features(raw)

    def copy_actor(self) -> Actor:
        """A NumPy copy of a plain actor, for the workers."""
        return self._numpy_actor(copies=True)

    @cached_property
    def live_actor(self) -> LiveActor:
        """For `predict`, whose observations have already passed any VecNormalize."""
        return LiveActor(self.network, partial(_actor_on_same_memory, replace(self, vec_normalize=None)))

    def _numpy_actor(self, copies: bool) -> Actor:
        assert self.plain is not None
        network = self.network
        mean, gain, clip = self.statistics()
        log_std = getattr(network, "log_std", None)
        body = network.mlp_extractor
        noise = np.zeros(0) if log_std is None else np.array(log_std.numpy(force=True), copy=copies or None)
        layers = [in_numpy(layer, copies) for layer in self.plain.actor]
        cell = [in_numpy(layer, copies) for layer in (body.of_features, body.of_state)] if self.state_size else []
        statistics = mean, self.for_actor(gain), clip
        return Actor(self.encoder, statistics, layers, self.parts, None if network.squash_output else noise, cell)

    @property
    def _convolutional_extractors(self) -> list[ConvolutionalExtractor]:
        extractors = {self.network.pi_features_extractor, self.network.vf_features_extractor}
        return [extractor for extractor in extractors if isinstance(extractor, ConvolutionalExtractor)]

    @property
    def _is_shown(self) -> np.ndarray:
        """For each feature of the flattened observation, whether the actor may see it."""
        return np.repeat(np.logical_not(self.interface.is_hidden), self.encoder.sizes)

    def _distribution(self, observations: Any) -> Any:
        action_dist = self.network.action_dist
        if not isinstance(action_dist, StateDependentNoiseDistribution):
            return self.network.get_distribution(observations)
        # SB3 detaches the features that this std depends on, but the KL still changes with them.
        learned_features = action_dist.learn_features
        action_dist.learn_features = True
        try:
            return self.network.get_distribution(observations)
        finally:
            action_dist.learn_features = learned_features


def _actor_on_same_memory(policy: Policy) -> Actor | None:
    policy = replace(policy)  # with no cached facts
    network = policy.network
    is_numpy_ready = all(weight.is_cpu and weight.dtype == torch.float32 for weight in network.action_net.parameters())
    if policy.plain and is_numpy_ready and predicts_as_sb3(network) and not network.use_sde:
        return replace(policy._numpy_actor(copies=False), multiplies_by_row=False)
    return None


def row_count(observations: Any) -> int:
    return len(next(iter(observations.values())) if isinstance(observations, dict) else observations)
