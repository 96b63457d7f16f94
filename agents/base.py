"""An agent's settings, and how it is built from them."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import torch
from stable_baselines3.common import policies
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from curvrl.agents import defaults
from curvrl.agents.heads import head_for
from curvrl.agents.reuse import KeptRollout
from curvrl.agents.saving import FORMAT_VERSION, SavableAgent, short_options
from curvrl.agents.support import check_spaces, has_images, stored_space
from curvrl.envs import make_vec_env
from curvrl.envs.robots import ROBOTS
from curvrl.errors import require
from curvrl.providers import Provider


class Agent(SavableAgent):
    """
    The arguments are those of sb3-contrib's TRPO, in its order. These are new or differ:

    Args:
        provider: a name, `module:Class` or an instance of `Provider`.
        provider_options: arguments for a provider that is given by name.
        target_kl: the bound on the joint KL(old, new), summed over the action's dimensions, where
            sb3-contrib averages over them. By default it grows with their number.
        cg_damping, cg_max_steps: short for the provider options `damping` and `max_steps`. The damping
            is added to the Fisher matrix of the joint KL.
        ent_coef: the weight of the policy's entropy in the objective.
        anneal: whether that weight and the KL bound fall in a line over `learn`, to a twentieth at its end.
        final_gamma: the discount at the end of `learn`. The horizon 1 / (1 - gamma) grows to it geometrically.
        final_std_ratio: steers the action noise, by the entropy's weight, to this share of its first size at the
            end of `learn`. For a `Box` without `use_sde`.
        bound_coef: the weight of a penalty on mean actions outside a `Box`.
        reused_rollouts: how many earlier rollouts the actor learns from again, with importance weights.
        n_steps: the steps of each environment in one update; by default, 2048 over all of them.
        learning_rate, batch_size, n_critic_updates: the critic's rate, minibatch and epochs.
        device: `auto` takes a GPU only for image observations.
    """

    policy_aliases: ClassVar[dict[str, type[policies.BasePolicy]]] = {
        "MlpPolicy": policies.ActorCriticPolicy,
        "CnnPolicy": policies.ActorCriticCnnPolicy,
        "MultiInputPolicy": policies.MultiInputActorCriticPolicy,
    }
    target_kl: float

    def __init__(
        self,
        policy: str | type[policies.ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-3,
        n_steps: int | None = None,
        batch_size: int = 256,
        gamma: float = 0.99,
        cg_max_steps: int | None = None,
        cg_damping: float | None = None,
        line_search_shrinking_factor: float = 0.8,
        line_search_max_iter: int = 10,
        n_critic_updates: int = 10,
        gae_lambda: float = 0.95,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = True,
        target_kl: float | None = None,
        sub_sampling_factor: int = 1,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        provider: str | Provider = "adacurv-adam",
        provider_options: Mapping[str, Any] | None = None,
        ent_coef: float = 0.0,
        anneal: bool = False,
        final_gamma: float | None = None,
        final_std_ratio: float | None = None,
        bound_coef: float = 0.0,
        reused_rollouts: int = 0,
    ) -> None:
        require(n_steps is None or n_steps >= 1, f"n_steps must be at least 1, but is {n_steps}.")
        require(target_kl is None or 0 < target_kl < math.inf, f"target_kl must be positive, but is {target_kl}.")
        if env is not None:  # SB3 passes None when it loads a model
            env = make_vec_env(env) if isinstance(env, str) and env in ROBOTS else maybe_make_env(env, verbose)
            check_spaces(env.observation_space, env.action_space)
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            n_steps=n_steps or 0,
            gamma=gamma,
            gae_lambda=gae_lambda,
            ent_coef=ent_coef,
            vf_coef=0.0,
            max_grad_norm=0.0,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
        )
        self.anneal = anneal
        self._first_gamma, self.final_gamma = gamma, final_gamma
        self.final_std_ratio = final_std_ratio
        self.bound_coef = bound_coef
        self.reused_rollouts = reused_rollouts
        self._kept: list[KeptRollout] = []
        self.batch_size = batch_size
        self.n_critic_updates = n_critic_updates
        self.line_search_shrinking_factor = line_search_shrinking_factor
        self.line_search_max_iter = line_search_max_iter
        self.normalize_advantage = normalize_advantage
        self.sub_sampling_factor = sub_sampling_factor
        self.target_kl = target_kl or 0.0
        self.provider = provider  # type: ignore[assignment]  # built in _setup_model, which loading calls too
        self.provider_options = dict(provider_options or {})
        for option, value in short_options({"cg_max_steps": cg_max_steps, "cg_damping": cg_damping}).items():
            require(option not in self.provider_options, f"The provider's {option} is given twice.")
            self.provider_options[option] = value
        self._format_version = FORMAT_VERSION
        self._choose_device = device == "auto"
        self._failures_in_a_row = 0
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        require(
            self._format_version <= FORMAT_VERSION,
            f"This model was saved in format {self._format_version} by a newer curvrl. Upgrade curvrl to load it.",
        )
        self.n_steps = self.n_steps or math.ceil(defaults.SAMPLES_PER_UPDATE / self.n_envs)
        self.target_kl = self.target_kl or defaults.target_kl(self.action_space)
        self._check_settings()
        if self._choose_device and not has_images(self.observation_space):
            self.device = torch.device("cpu")
        self._setup_provider()

        given = self.policy_kwargs
        if self.policy_class in self.policy_aliases.values() and not self.use_sde:
            self.policy_kwargs = {"log_std_init": defaults.LOG_STD_INIT, **given}
        super()._setup_model()
        self.policy_kwargs = given  # SB3's load compares these with the caller's
        self.rollout_buffer.observation_space = stored_space(self.observation_space)
        head_for(self.policy.action_dist)
        self._entropy = int(np.random.randint(2**31)) if self.seed is None else self.seed
        if type(self.policy.optimizer) is torch.optim.Adam:
            for group in self.policy.optimizer.param_groups:
                if group["fused"] is None and group["foreach"] is None:
                    group["fused"] = True

    def _check_settings(self) -> None:
        sizes = ("n_steps", "batch_size", "line_search_max_iter", "sub_sampling_factor")
        for name in (*sizes, "n_critic_updates", "reused_rollouts"):
            value = getattr(self, name)
            require(isinstance(value, Integral), f"{name} must be an integer, but is {value!r}.")
        for name in sizes:
            require(getattr(self, name) >= 1, f"{name} must be at least 1, but is {getattr(self, name)}.")
        for name in ("gamma", "gae_lambda"):
            require(0 <= getattr(self, name) <= 1, f"{name} must be from 0 to 1, but is {getattr(self, name)}.")
        for name in ("ent_coef", "bound_coef", "n_critic_updates", "reused_rollouts"):
            require(0 <= getattr(self, name) < math.inf, f"{name} must not be negative, but is {getattr(self, name)}.")
        require(
            self.final_gamma is None or (0 <= self.final_gamma < 1 and self.gamma < 1),
            f"gamma and final_gamma must be from 0 to below 1, but are {self.gamma} and {self.final_gamma}.",
        )
        ratio = self.final_std_ratio
        require(ratio is None or 0 < ratio < math.inf, f"final_std_ratio must be positive, but is {ratio}.")
        require(0 < self.line_search_shrinking_factor < 1, "line_search_shrinking_factor must be between 0 and 1.")
        require(
            self.n_steps * self.n_envs > self.sub_sampling_factor or not self.normalize_advantage,
            "Normalising advantages needs at least 2 samples in an update. Raise n_steps.",
        )

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_choose_device", "_failures_in_a_row", "_kept"]
