"""What a critic is, and the value function, whose advantages weight the score gradient."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import explained_variance
from torch import Tensor

from curvrl.agents.experience import Experience, Samples
from curvrl.agents.fisher import linearise
from curvrl.agents.networks import critic_mlp, features, parameters_behind, select
from curvrl.agents.objective import Objective, Terms, surrogate
from curvrl.agents.policy import Policy

_Gradients = Callable[[Tensor], Sequence[Tensor]]


class Critic(ABC):
    """Its fit is put off until `settle`, so that it can run while the workers collect."""

    _unfinished: Callable[[], None] | None = None

    def take_in(self, experience: Experience, terms: Terms) -> bool:
        """See the newest rollout, and tell whether there is enough to learn from."""
        return True

    @abstractmethod
    def objective(self, policy: Policy, experience: Experience, terms: Terms) -> Objective: ...

    @abstractmethod
    def fit(self, policy: Policy, terms: Terms) -> None: ...

    @abstractmethod
    def stats(self, experience: Experience) -> dict[str, float]: ...

    def settle(self) -> None:
        work, self._unfinished = self._unfinished, None
        if work is not None:
            work()

    def state_dict(self) -> dict[str, Any]:
        """What it holds beyond the policy's own value network."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return None


class ValueCritic(Critic):
    def objective(self, policy: Policy, experience: Experience, terms: Terms) -> Objective:
        recipe = terms.recipe
        self._newest, *earlier = experience.samples(policy)
        parts = [part.rows(slice(None, None, recipe.sub_sampling_factor)) for part in (self._newest, *earlier)]
        batch = Samples.join(parts) if earlier else parts[0]
        actor = linearise(policy, batch.observations, batch.masks)
        if earlier:  # the gradient needs the samples more than the damped Fisher does, whose products are the cost
            actor = replace(actor, fisher=linearise(policy, parts[0].observations, parts[0].masks).fisher)
        self._actor_parameters = actor.layout.parameters
        return Objective(policy, actor, surrogate(actor, batch, recipe.normalize_advantage), terms.bonus)

    def fit(self, policy: Policy, terms: Terms) -> None:
        self._unfinished = partial(
            _fit,
            policy.network,
            self._actor_parameters,
            self._newest.observations,
            self._newest.returns,
            epochs=terms.recipe.n_critic_updates,
            batch_size=terms.recipe.batch_size,
            generator=torch.Generator().manual_seed(int(terms.random.integers(2**32))),
        )

    def stats(self, experience: Experience) -> dict[str, float]:
        values, returns = experience.buffer.values.ravel(), experience.buffer.returns.ravel()
        loss = float(((returns - values) ** 2).mean())
        return {"train/value_loss": loss, "train/explained_variance": explained_variance(values, returns)}


def _fit(
    policy: ActorCriticPolicy,
    actor_parameters: Sequence[Tensor],
    observations: PyTorchObs,
    returns: Tensor,
    *,
    epochs: int,
    batch_size: int,
    generator: torch.Generator,
) -> None:
    """Minimise the squared error on shuffled minibatches, with the policy's own optimizer."""
    mlp = critic_mlp(policy)
    if mlp is None:
        parameters, gradients = _autograd_gradients(policy, actor_parameters, observations, returns)
    else:
        parameters = list(mlp.layout.parameters)
        values = [parameter.detach() for parameter in parameters]
        inputs, targets = features(policy, observations), returns[:, None]

        def gradients(rows: Tensor) -> Sequence[Tensor]:
            layer_inputs, (predicted,) = mlp.forward(values, inputs.index_select(0, rows))
            slope = predicted.sub_(targets.index_select(0, rows)).mul_(2 / len(rows))
            return mlp.pull(values, layer_inputs, (slope,))

    policy.optimizer.zero_grad()
    for _ in range(epochs if parameters else 0):
        for rows in torch.randperm(len(returns), generator=generator).to(returns.device).split(batch_size):
            for parameter, gradient in zip(parameters, gradients(rows), strict=True):
                # Fused Adam walks memory in order, so a gradient must be laid out like its parameter.
                same_layout = gradient.stride() == parameter.stride()
                parameter.grad = gradient if same_layout else torch.empty_like(parameter).copy_(gradient)
            policy.optimizer.step()
    policy.optimizer.zero_grad()


def _autograd_gradients(
    policy: ActorCriticPolicy, actor_parameters: Sequence[Tensor], observations: PyTorchObs, returns: Tensor
) -> tuple[list[Tensor], _Gradients]:
    shared = None
    if policy.share_features_extractor and type(policy).predict_values is ActorCriticPolicy.predict_values:
        with torch.no_grad():  # the extractor is the actor's, so its features are the same in every epoch
            shared = policy.extract_features(observations)

    def predict(rows: Tensor | slice) -> Tensor:
        if isinstance(shared, Tensor):
            return policy.value_net(policy.mlp_extractor.forward_critic(shared[rows]))
        return policy.predict_values(select(observations, rows))

    taken = {id(parameter) for parameter in actor_parameters}
    parameters = [own for own in parameters_behind([predict(slice(2))], policy) if id(own) not in taken]

    def gradients(rows: Tensor) -> Sequence[Tensor]:
        return torch.autograd.grad((predict(rows).flatten() - returns[rows]).square().mean(), parameters)

    return parameters, gradients
