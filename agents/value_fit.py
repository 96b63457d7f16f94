"""Fitting the value network to returns, on shuffled minibatches and with the policy's own optimizer."""

from collections.abc import Callable, Iterable, Sequence

import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from curvrl.agents.adam import Adam
from curvrl.agents.networks import critic_mlp, features, parameters_behind, select

_Gradients = Callable[[Tensor], Sequence[Tensor]]


def fit_values(
    policy: ActorCriticPolicy,
    actor_parameters: Sequence[Tensor],
    observations: PyTorchObs,
    returns: Tensor,
    *,
    epochs: int,
    batch_size: int,
    generator: torch.Generator,
) -> None:
    orders = (torch.randperm(len(returns), generator=generator).to(returns.device) for _ in range(epochs))
    batches = (rows for order in orders for rows in order.split(batch_size))
    mlp, optimizer = critic_mlp(policy), policy.optimizer
    if mlp is None:
        _descend(optimizer, *_autograd_gradients(policy, actor_parameters, observations, returns), batches)
        return
    parameters, inputs, targets = mlp.layout.parameters, features(policy, observations), returns[:, None]

    def gradients(values: Sequence[Tensor], rows: Tensor) -> Sequence[Tensor]:
        layer_inputs, (predicted,) = mlp.forward(values, inputs.index_select(0, rows))
        return mlp.pull(values, layer_inputs, (predicted.sub_(targets.index_select(0, rows)).mul_(2 / len(rows)),))

    if isinstance(optimizer, Adam) and optimizer.can_descend(mlp.layout):
        optimizer.descend(mlp.layout, gradients, batches)
    else:
        values = [parameter.detach() for parameter in parameters]
        _descend(optimizer, parameters, lambda rows: gradients(values, rows), batches)


def _descend(
    optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor], gradients: _Gradients, batches: Iterable[Tensor]
) -> None:
    optimizer.zero_grad()
    for rows in batches if parameters else ():
        for parameter, gradient in zip(parameters, gradients(rows), strict=True):
            # Fused Adam walks memory in order, so a gradient must be laid out like its parameter.
            same_layout = gradient.stride() == parameter.stride()
            parameter.grad = gradient if same_layout else torch.empty_like(parameter).copy_(gradient)
        optimizer.step()
    optimizer.zero_grad()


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
