"""From a config to an agent, and from an agent to a checkpoint's contents and back."""

import math
from collections import deque
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch import nn

from curvrl.agents import NPG, TRPO
from curvrl.agents.base import Agent
from curvrl.agents.defaults import action_count
from curvrl.agents.support import check_spaces, has_images, parts
from curvrl.devices import choose_device
from curvrl.errors import require
from curvrl.providers.registry import describe
from curvrl.runs.config import TrainConfig

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
_CONTINUOUS: dict[str, Any] = {"gamma": 0.98, "final_gamma": 0.993, "reused_rollouts": 3}
_DISCRETE: dict[str, Any] = {"gamma": 0.99, "final_gamma": None, "reused_rollouts": 0}
_LOG_STD_INIT = -0.25  # wider than the agents' own, since here the noise is steered down
_SDE_LOG_STD_INIT = -2.0  # that noise adds up over the last layer's features
_SEVERAL_ACTIONS = 3
_SMALLEST_CNN_SIDE = 36  # pixels that the kernels of SB3's network need
_AGENT_SETTINGS = {
    "provider",
    "provider_options",
    "seed",
    "n_steps",
    "target_kl",
    "gae_lambda",
    "normalize_advantage",
    "line_search_shrinking_factor",
    "line_search_max_iter",
    "sub_sampling_factor",
    "ent_coef",
    "anneal",
    "final_std_ratio",
    "bound_coef",
    "use_sde",
    "sde_sample_freq",
    "learning_rate",
    "batch_size",
    "n_critic_updates",
}


def build_agent(config: TrainConfig, env: VecEnv) -> Agent:
    observations = env.observation_space
    check_spaces(observations, env.action_space)
    policy_kwargs = {
        "net_arch": {"pi": list(config.actor_layers), "vf": list(config.critic_layers)},
        "activation_fn": _ACTIVATIONS[config.actor_activation],
        "optimizer_kwargs": {"eps": 1e-5, "weight_decay": config.critic_weight_decay},
    }
    if config.log_std_init is not None:
        policy_kwargs["log_std_init"] = config.log_std_init
    else:
        policy_kwargs["log_std_init"] = _SDE_LOG_STD_INIT if config.use_sde else _log_std_init(env.action_space)
    by_rule = _CONTINUOUS if isinstance(env.action_space, spaces.Box) else _DISCRETE
    chosen = by_rule | config.model_dump(include=set(by_rule), exclude_none=True)
    if config.gamma is not None:
        chosen["final_gamma"] = config.final_gamma
    agent = {"trpo": TRPO, "npg": NPG}[config.algo](
        _policy_name(observations),
        _normalised(env, chosen["gamma"]) if config.normalize else env,
        policy_kwargs=policy_kwargs,
        device=choose_device(config.device, has_images(observations)),
        **config.model_dump(include=_AGENT_SETTINGS),
        **chosen,
    )
    critic = agent.policy.mlp_extractor.value_net
    for position in range(1, len(critic), 2):  # SB3 has one argument for both networks
        critic[position] = _ACTIVATIONS[_critic_activation(config, env.action_space)]()
    return agent


def resolved(config: TrainConfig, agent: Agent) -> TrainConfig:
    """The config with every default spelled out, so that it means the same in later versions."""
    _, options = describe(agent.provider) or (None, agent.provider_options)
    chosen = {name: getattr(agent, name) for name in ("n_steps", "target_kl", *_CONTINUOUS)}
    chosen["critic_activation"] = _critic_activation(config, agent.action_space)
    return config.model_copy(update={**chosen, "log_std_init": agent.policy.log_std_init, "provider_options": options})


def agent_state(agent: Agent) -> dict[str, Any]:
    parameters = agent.get_parameters()
    return {
        "policy": parameters["policy"],
        "critic_optimizer": parameters["policy.optimizer"],
        "provider": parameters["_provider_state"],
        "statistics": {name: [part.mean, part.var, part.count] for name, part in _statistics(agent).items()},
        "updates": agent._n_updates,
        "episodes": [[episode["r"], episode["l"]] for episode in agent.ep_info_buffer or ()],
        "successes": list(agent.ep_success_buffer or ()),
    }


def restore_policy(agent: Agent, state: dict[str, Any]) -> None:
    """What acting needs: the weights and the observation statistics."""
    shapes = [
        {name: tensor.shape for name, tensor in own.items()} for own in (agent.policy.state_dict(), state["policy"])
    ]
    require(shapes[0] == shapes[1], "The environment's spaces are no longer those that this policy was trained on.")
    agent.policy.load_state_dict(state["policy"])
    for name, part in _statistics(agent).items():
        part.mean, part.var, part.count = state["statistics"][name]


def restore_training(agent: Agent, state: dict[str, Any], steps: int) -> None:
    restore_policy(agent, state)
    learned = {"policy.optimizer": state["critic_optimizer"], "_provider_state": state["provider"]}
    agent.set_parameters(learned, exact_match=False)
    agent.num_timesteps, agent._n_updates = steps, state["updates"]
    agent.ep_info_buffer = deque(({"r": r, "l": length} for r, length in state["episodes"]), agent._stats_window_size)
    agent.ep_success_buffer = deque(state["successes"], agent._stats_window_size)
    if steps:  # otherwise the run would replay its first episodes
        agent.set_random_seed(int(np.random.SeedSequence([agent.seed or 0, steps]).generate_state(1)[0]))


def _policy_name(observations: spaces.Space) -> str:
    # An image's shortest axis holds its channels, whether first or last.
    sides = [sorted(part.shape or ())[1] for part in parts(observations) if is_image_space(part)]
    fits_cnn = all(side >= _SMALLEST_CNN_SIDE for side in sides)
    if not isinstance(observations, spaces.Dict):
        return "CnnPolicy" if sides and fits_cnn else "MlpPolicy"
    require(
        fits_cnn,
        f"Images in a Dict need {_SMALLEST_CNN_SIDE} pixels a side. "
        "gymnasium.wrappers.FlattenObservation turns smaller ones into a vector.",
    )
    return "MultiInputPolicy"


def _log_std_init(actions: spaces.Space) -> float:
    """One or two actions share the variance of three, since all the exploring falls to them."""
    return _LOG_STD_INIT + math.log(max(_SEVERAL_ACTIONS / action_count(actions), 1)) / 2


def _critic_activation(config: TrainConfig, actions: spaces.Space) -> str:
    # ReLU suits the robots. In small swing-up tasks, whose returns start negative, it teaches the policy to hang still.
    return config.critic_activation or ("relu" if action_count(actions) >= _SEVERAL_ACTIONS else "tanh")


def _normalised(env: VecEnv, gamma: float) -> VecNormalize:
    def is_measured(space: spaces.Space) -> bool:
        return isinstance(space, spaces.Box) and not is_image_space(space)

    if isinstance(env.observation_space, spaces.Dict):
        keys = [key for key, part in env.observation_space.items() if is_measured(part)]
        return VecNormalize(env, gamma=gamma, norm_obs=bool(keys), norm_obs_keys=keys)
    return VecNormalize(env, gamma=gamma, norm_obs=is_measured(env.observation_space))


def _statistics(agent: Agent) -> dict[str, RunningMeanStd]:
    normaliser = agent.get_vec_normalize_env()
    if normaliser is None:
        return {}
    observed = normaliser.obs_rms if normaliser.norm_obs else {}
    parts = observed if isinstance(observed, dict) else {"": observed}
    return {"returns": normaliser.ret_rms, **{f"observation/{key}": part for key, part in parts.items()}}
