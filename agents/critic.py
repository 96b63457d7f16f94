"""Fitting the value function, without touching what the actor depends on."""

from collections.abc import Callable, Sequence

import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from curvrl.agents.networks import critic_mlp, parameters_behind, select

_Gradients = Callable[[Tensor], Sequence[Tensor]]


def fit_critic(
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
    if mlp is None or isinstance(observations, dict):
        parameters, gradients = _autograd_gradients(policy, actor_parameters, observations, returns)
    else:
        parameters = list(mlp.layout.parameters)
        values = [parameter.detach() for parameter in parameters]
        inputs, targets = observations.reshape(len(returns), -1).to(values[0]), returns[:, None]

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
    features = None
    if policy.share_features_extractor and type(policy).predict_values is ActorCriticPolicy.predict_values:
        with torch.no_grad():  # the extractor is the actor's, so its features are the same in every epoch
            features = policy.extract_features(observations)

    def predict(rows: Tensor | slice) -> Tensor:
        if isinstance(features, Tensor):
            return policy.value_net(policy.mlp_extractor.forward_critic(features[rows]))
        return policy.predict_values(select(observations, rows))

    taken = {id(parameter) for parameter in actor_parameters}
    parameters = [own for own in parameters_behind([predict(slice(2))], policy) if id(own) not in taken]

    def gradients(rows: Tensor) -> Sequence[Tensor]:
        return torch.autograd.grad((predict(rows).flatten() - returns[rows]).square().mean(), parameters)

    return parameters, gradients
