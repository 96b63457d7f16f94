"""The one adapter to Stable-Baselines3: arguments, `learn`, callbacks, logging and state."""

import dataclasses
import io
import math
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from curvrl.agents import choices, collector, logs, saving
from curvrl.agents.adapting import adapt
from curvrl.agents.checkpoint import FORMAT_VERSION
from curvrl.agents.collection import Collection, has_masks, peel, step_reader
from curvrl.agents.course import Course
from curvrl.agents.critic import ValueCritic
from curvrl.agents.diagnosis import Diagnosis, clipped_share
from curvrl.agents.experience import Experience, is_plain
from curvrl.agents.horizon import LONG_GAMMA, Horizon
from curvrl.agents.normaliser import RewardScale
from curvrl.agents.objective import Terms
from curvrl.agents.own_env import OwnEnv, environment
from curvrl.agents.pathwise import QCritic
from curvrl.agents.policy import ALIASES, Policy, build_network, sample_count, weight_shapes
from curvrl.agents.recipe import Recipe
from curvrl.agents.replay import Replay
from curvrl.agents.support import check_policy, each_part, encode_space, has_images, stored
from curvrl.agents.update import FullStep, LineSearch, Outcome, Solver, update
from curvrl.envs.source import Source
from curvrl.envs.worlds.batches import require_finite
from curvrl.errors import TrainingError, require
from curvrl.providers import Provider, make_provider
from curvrl.providers.base import UnusableDirection
from curvrl.providers.registry import describe

_MAX_FAILURES_IN_A_ROW = 5
_UPDATES_FOR_WIDE_NOISE = 100
_OF_EPISODES = ("r", "l", "t", "info")  # a Monitor may add anything else
_SMALL_POLICY = 100_000  # parameters, below which a second thread costs more than it gives


class Agent(OnPolicyAlgorithm):
    """The arguments are those of sb3-contrib's TRPO, in its order. None leaves a setting to the recipe.

    Args:
        env: an environment, a vector of them, or an id, for which the agent makes batched worlds.
        n_steps: the steps of each environment in one update. With an id and no `n_envs`, of all its worlds together.
        target_kl: bounds the joint KL(old, new), summed over the action's dimensions. A number, or a function of
            the progress that remains, from 1 to 0.
        cg_damping, cg_max_steps: short for the provider options `damping` and `max_steps`.
        device: `auto` takes a GPU only for image observations.
        provider: a name, `module:Class` or an instance of `Provider`.
        planned_steps: the length of a run that takes several calls of `learn`, for its schedules to span.
        settings: any other setting of the recipe, such as `preset`.
    """

    policy_aliases: ClassVar = ALIASES
    step_rule: ClassVar[type[FullStep]]
    provider: Provider
    provider_options: dict[str, Any]

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: Any,
        learning_rate: float | Schedule | None = None,
        n_steps: int | None = None,
        batch_size: int | None = None,
        gamma: float | None = None,
        cg_max_steps: int | None = None,
        cg_damping: float | None = None,
        line_search_shrinking_factor: float | None = None,
        line_search_max_iter: int | None = None,
        n_critic_updates: int | None = None,
        gae_lambda: float | None = None,
        use_sde: bool | None = None,
        sde_sample_freq: int | None = None,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool | None = None,
        target_kl: float | Schedule | None = None,
        sub_sampling_factor: int | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        provider: str | Provider = "adacurv-adam",
        planned_steps: int | None = None,
        **settings: Any,
    ) -> None:
        named = {name: value for name, value in locals().items() if name in Recipe.model_fields and value is not None}
        given = choices.given_recipe(settings | named, cg_damping=cg_damping, cg_max_steps=cg_max_steps)
        check_policy(policy)
        require(planned_steps is None or planned_steps >= 1, f"planned_steps must be positive, not {planned_steps}.")
        env = None if env is None else environment(env)  # SB3 passes None when it loads a model
        self._env_space = None if env is None else env.observation_space  # before SB3 puts an image's channels first
        super().__init__(
            policy,
            env,
            **dict.fromkeys(("learning_rate", "n_steps", "gamma", "gae_lambda", "ent_coef"), 0),  # type: ignore[arg-type]
            vf_coef=0.0,
            max_grad_norm=0.0,
            use_sde=given.use_sde,
            sde_sample_freq=given.sde_sample_freq,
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
        self._own_worlds: int | None = None  # how many, where the agent makes them
        self._source: Source | None = None  # of an environment that is made when it is first needed
        self._spare_noise = 0.0
        self._with_score: dict[str, Any] = {}  # the settings for that gradient, where a rule has chosen the other
        self._run: dict[str, Any] = {}  # the config of the run that it was opened from
        self._outer_statistics: dict[str, torch.Tensor] | None = {}  # of the VecNormalize that it was saved in
        if self.env is not None:
            context = self.env, self.policy_class, self.policy_kwargs, rollout_buffer_class
            recipe, makes_worlds = choices.resolve(given, *context), OwnEnv.behind(self.env) is not None
            vars(self).update(choices.attributes(recipe, makes_worlds))
            if recipe.gradient == "pathwise" and given.gradient is None:
                other = choices.resolve(given.model_copy(update={"gradient": "score"}), *context)
                self._with_score = choices.attributes(other, makes_worlds) | {"provider": provider}
            self._spare_noise = choices.spare_noise(
                given, recipe, self.action_space, self.policy_class, self.policy_kwargs
            )
        self.provider = provider  # type: ignore[assignment]  # built in _setup_model, which loading calls too
        self.planned_steps = planned_steps
        self._format_version, self._choose_device = FORMAT_VERSION, device == "auto"
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        if self._choose_device and not has_images(self.observation_space):
            self.device = torch.device("cpu")
        self._setup_provider()
        recipe = self.recipe
        require(
            self.n_steps * self.n_envs > recipe.sub_sampling_factor or not recipe.normalize_advantage,
            "Normalising advantages needs at least 2 samples in an update. Raise n_steps.",
        )
        self._setup_lr_schedule()
        self._entropy = int(np.random.randint(2**31))
        self.set_random_seed(self.seed)
        both = self.observation_space, self.action_space
        self.policy = build_network(self.policy_class, self.policy_kwargs, recipe, *both, self.lr_schedule)
        self.policy.to(self.device)
        self.normalize_observations, self._first_size = self.acting.normaliser is not None, self.acting.weight_size()
        self._critic = QCritic(self.acting, recipe) if recipe.gradient == "pathwise" else ValueCritic()
        self._course, self._horizon = Course(), Horizon()
        self._experience = Experience(RewardScale(self.gamma) if recipe.normalize else None)
        self._diagnosis, self._collector = Diagnosis(), collector.Collector()
        self._worlds: VecEnv | None = None  # what collects
        self._reader: str | None = None  # a callback that reads single steps
        self._failures_in_a_row, self._told, self._is_masked = 0, "", False
        is_dict = isinstance(self.observation_space, spaces.Dict)
        self.rollout_buffer_class = self.rollout_buffer_class or (DictRolloutBuffer if is_dict else RolloutBuffer)
        self.rollout_buffer = self.rollout_buffer_class(
            self.n_steps,
            each_part(stored, self.observation_space),
            self.action_space,
            device=self.device,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            n_envs=self.n_envs,
            **self.rollout_buffer_kwargs,
        )
        if self.env is not None:
            self.set_env(self.env, force_reset=False)
        if self.planned_steps:
            self._suit_noise_to(self.planned_steps)

    def _suit_noise_to(self, steps: int) -> None:
        """Give up the wide first noise of few actions where the run has too few updates to narrow it again."""
        spare, self._spare_noise = self._spare_noise, 0.0
        if lowering := spare * max(1 - steps / (self.n_steps * self.n_envs * _UPDATES_FOR_WIDE_NOISE), 0):
            self.log_std_init = self.acting.lower_first_noise(lowering)

    def _setup_provider(self) -> None:
        self._provider_path = self.provider if isinstance(self.provider, str) else None
        self.provider = make_provider(self.provider, self.provider_options)
        self._solver = Solver(self.provider)

    @property
    def recipe(self) -> Recipe:
        """The settings, which `policy_kwargs` override. Each is also an attribute."""
        own_name = choices.provider_name(self._provider_path or self.provider)
        name, options = describe(self.provider) or (own_name, self.provider_options)
        values = {field: getattr(self, field) for field in Recipe.model_fields}
        values |= {"provider": name, "provider_options": options}
        if self._own_worlds and self.n_steps % self._own_worlds == 0:
            values |= {"n_envs": self._own_worlds, "n_steps": self.n_steps // self._own_worlds}
        return Recipe.parse(values)

    @property
    def collection(self) -> Collection:
        """Which way rollouts are collected, and why, with the callbacks of the last `learn`. Print it."""
        env = None if self._is_batched() else self.env
        return Collection.plan(env, self.acting, self.rollout_buffer, self._reader)

    @property
    def acting(self) -> Policy:
        """SB3's `policy`, with what lies between it and the environment."""
        outer = next((layer for layer in peel(self.env)[0] if isinstance(layer, VecNormalize)), None)
        return Policy(self.policy, self.observation_space, self.action_space, vars(self)["scale_actions"], outer)

    @property
    def replay(self) -> Replay | None:
        """That of the pathwise gradient. It is too large to be part of the state, and has files of its own."""
        return getattr(self._critic, "replay", None)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Any]:
        """The actions for one observation or a batch, in the environment's units, and among those masks allow."""
        return self.acting.predict(observation, state, episode_start, deterministic, action_masks)

    def export(self, path: str | Path) -> None:
        """Write an ONNX file that gives `predict`'s deterministic actions for a batch of raw observations."""
        from curvrl.agents.export import export

        require(
            self.acting.outer is self._vec_normalize_env and (self.acting.outer or self._outer_statistics == {}),
            "To be exported, the policy needs its environment, with its VecNormalize as the outer wrapper.",
        )
        own = OwnEnv.behind(self.env)
        run = self._run or {"env": own and own.source.env, "algo": type(self).__name__.lower(), "seed": self.seed}
        export(self.acting, self._env_space, self._is_masked, Path(path), {**run, "steps": self.num_timesteps})

    def get_env(self) -> VecEnv | None:
        """For an id this is one environment, whose `set_attr` and `env_method` also reach the batched worlds."""
        if self.env is None and self._source is not None:
            self.set_env(OwnEnv(self._source))
        return self.env

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """As in SB3, and for all that the constructor takes."""
        wrapped = self._wrap_env(environment(env), self.verbose)
        own, is_new = OwnEnv.behind(wrapped), wrapped is not self.env
        if self._own_worlds and own is None:  # an update keeps its samples
            self.n_envs, self._own_worlds = wrapped.num_envs, None
            self.n_steps = math.ceil(self.n_steps / self.n_envs)
        elif own is not None and not self._own_worlds:
            self._own_worlds, self.n_steps, self.n_envs = self.n_envs, self.n_steps * self.n_envs, 1
        if self._outer_statistics != {} and not unwrap_vec_normalize(wrapped):
            warnings.warn("This model was trained inside a VecNormalize, and this environment has none.", stacklevel=2)
        choices.refuse_second_normaliser(self.acting, wrapped)
        super().set_env(wrapped, force_reset)
        self._is_masked |= has_masks(wrapped, self.action_space)
        if own is not None:
            own.share(self._own_worlds or 1)
            if is_new:
                own.seed(self._entropy)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        self._entropy = self._entropy if seed is None else seed

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As in SB3. The schedules span a first call; later ones, and one without a reset, follow an open course."""
        name = tb_log_name or type(self).__name__
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, name, progress_bar
        )
        callback.on_training_start(locals(), globals())
        assert self._worlds is not None
        train = self._update if type(self).train is Agent.train else self.train  # a subclass's must not be bypassed
        iteration = 0
        with _threads_for(self.policy):
            while self.num_timesteps < total_timesteps:
                if not self.collect_rollouts(
                    self._worlds, callback, self.rollout_buffer, self.rollout_buffer.buffer_size
                ):
                    break
                iteration += 1
                # The last rollout may pass the total, where SB3's schedules would go negative.
                self._update_current_progress_remaining(min(self.num_timesteps, total_timesteps), total_timesteps)
                train()
                if log_interval and (iteration % log_interval == 0 or self.num_timesteps >= total_timesteps):
                    logs.dump(self, iteration)
            self._critic.settle()
        callback.on_training_end()
        return self

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        env = self.get_env()
        require(env is not None, "The agent has no environment. Give one to load, or call set_env.")
        assert env is not None
        self._course.earlier_steps += self.num_timesteps * reset_num_timesteps
        starts_afresh = reset_num_timesteps or self._last_obs is None
        total, callback = super()._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        self._reader, own = step_reader(callback), OwnEnv.behind(env)
        # A callback that reads single steps expects them from the one environment that it can see.
        worlds = own.worlds if own and self._is_batched() and not self._reader else env
        has_moved = self._worlds not in (None, worlds) or sample_count(self._last_obs) != worlds.num_envs
        has_moved |= collector.is_ahead(worlds) and not self.collection.is_whole
        if (starts_afresh and worlds is not env) or (has_moved and not starts_afresh):
            self._last_obs, self._last_episode_starts = worlds.reset(), np.ones(worlds.num_envs, bool)  # type: ignore[assignment]
        if starts_afresh or has_moved:
            self._experience.forget()
            self._horizon.forget()
        self._worlds, samples = worlds, self.n_steps * self.n_envs
        # In place, since a callback may hold it already. Each rollout makes its arrays anew.
        self.rollout_buffer.buffer_size, self.rollout_buffer.n_envs = samples // worlds.num_envs, worlds.num_envs
        is_whole = reset_num_timesteps and not self._n_updates
        self.acting.spare_trained_weights(self._first_size)
        self._outer_statistics = {}  # from here on, the present environment's count
        if is_whole:
            self._suit_noise_to(total)
        self._course.begin((self.num_timesteps, total), samples, is_whole, self.planned_steps)
        if self.verbose >= 1 and self._told != (told := f"Collecting {self.collection}."):
            print(told)
            self._told = told
        return total, callback

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        def count_step() -> bool:
            for _ in range(env.num_envs // self.n_envs):  # the agent's own worlds count as one environment
                self.num_timesteps += self.n_envs
                if not callback.on_step():
                    return False
            return True

        def on_step(names: dict[str, Any]) -> bool:
            self._last_obs, self._last_episode_starts = names["last_obs"], names["episode_starts"]
            callback.update_locals({**names, "self": self})
            goes_on, steps = count_step(), zip(names["dones"], names["infos"], strict=True)
            logs.note_episodes(self, [info for done, info in steps if done or "episode" in info])
            return goes_on

        require_finite("observation", self._last_obs)
        assert self._last_episode_starts is not None
        recipe = self._horizon.settings(self.recipe, self._course.progress(self.num_timesteps))
        policy, experience = self.acting, self._experience
        self.policy.set_training_mode(False)
        experience.buffer = rollout_buffer
        rollout_buffer.reset()
        rollout_buffer.gamma, rollout_buffer.gae_lambda = recipe.gamma, recipe.gae_lambda  # type: ignore[assignment]
        callback.update_locals({"env": env, "rollout_buffer": rollout_buffer, "n_rollout_steps": n_rollout_steps})
        callback.on_rollout_start()
        collected: collector.Collected | None
        if is_whole := Collection.plan(env, policy, rollout_buffer, step_reader(callback)).is_whole:
            is_last = self.num_timesteps + n_rollout_steps * env.num_envs >= self._course.steps[1]
            noise = self._random("noise")
            wait = self._collector.start_whole(env, policy, recipe, self._last_obs, n_rollout_steps, noise, is_last)
            self._critic.settle()
            collected = wait()
            logs.note_episodes(self, [info for _, _, info in collected[0].endings])
            collected = collected if all(count_step() for _ in range(n_rollout_steps)) else None
        else:
            self._critic.settle()
            start = self._last_obs, self._last_episode_starts
            collected = self._collector.collect_steps(env, policy, recipe, rollout_buffer, *start, on_step)
        if collected is None:
            self._last_obs = None  # the worlds are somewhere in the lost rollout
            return False

        rollout, log_probs = collected
        experience.add(rollout, log_probs, policy, recipe.reused_rollouts or 0, is_whole)
        experience.fill(policy, self._last_episode_starts)
        self._last_obs, self._last_episode_starts = policy.seen(collector.last(rollout)), rollout.dones[-1]
        if (share := clipped_share(rollout, policy)) is not None:
            self.logger.record("rollout/clipped_actions", share)
        if (own := OwnEnv.behind(self.env)) and env is not self.env:
            own.monitor(rollout)
        self._diagnosis.examine(rollout, policy, env)
        logs.note_choices(
            self, adapt(self.recipe, policy, experience, self._course, self._horizon, not self._n_updates)
        )
        following = torch.as_tensor(experience.newest.values[-1, :, None], device=self.device)
        callback.update_locals({"values": following, "dones": rollout.dones[-1], "new_obs": self._last_obs})
        callback.on_rollout_end()
        return True

    def train(self) -> None:
        """Update the actor and the critic from the last rollout."""
        self._update()
        self._critic.settle()

    def _update(self) -> None:
        self._critic.settle()
        self.policy.set_training_mode(False)  # dropout and BatchNorm act as they did in the rollout
        self._update_learning_rate(self.policy.optimizer)
        self._n_updates += 1
        if self.provider is not self._solver.provider:
            self._solver = Solver(self.provider)
        recipe, policy, progress = self.recipe, self.acting, self._course.progress(self.num_timesteps)
        step_rule = self.step_rule(recipe.kl_bound(progress, self._current_progress_remaining), recipe)
        terms = Terms(recipe, self._course.bonus(recipe, policy, progress), self._random("critic"), progress)
        self._experience.buffer = self.rollout_buffer
        try:
            outcome = update(policy, self._critic, self._experience, self._solver, step_rule, terms)
            self._failures_in_a_row = 0
        except UnusableDirection as failure:
            outcome = Outcome(cuts=recipe.line_search_max_iter, refusal=str(failure))
            self._failures_in_a_row += 1
            if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
                raise TrainingError(f"{self._failures_in_a_row} updates in a row failed: {failure}.") from failure
            warnings.warn(f"Update {self._n_updates} was skipped: {failure}.", RuntimeWarning, stacklevel=3)
        outcome.stats |= self._critic.stats(self._experience)
        logs.note_update(self, outcome, step_rule.bound, self._n_updates)

    def state_dict(self) -> dict[str, Any]:
        """All that the agent has learned and counted, as tensors and plain values."""
        parameters, scale = self.get_parameters(), self._experience.reward_scale
        return {
            "policy": parameters["policy"],
            "critic_optimizer": parameters["policy.optimizer"],
            "critic": self._critic.state_dict(),
            "provider": self._solver.state_dict(),
            "returns": scale and [float(scale.ret_rms.mean), float(scale.ret_rms.var), scale.ret_rms.count],
            "course": dataclasses.asdict(self._course),
            "horizon": dataclasses.asdict(self._horizon),
            "masked": self._is_masked,
            "spaces": [encode_space(self._env_space), encode_space(self.action_space)],
            "steps": self.num_timesteps,
            "updates": self._n_updates,
            "episodes": [{key: own[key] for key in _OF_EPISODES if key in own} for own in self.ep_info_buffer or ()],
            "successes": list(self.ep_success_buffer or ()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Return to a state from `state_dict`. Episodes start afresh, and are not those that the run began with."""
        require(
            weight_shapes(self.policy.state_dict()) == weight_shapes(state["policy"]),
            "The environment's spaces are no longer those that this policy was trained on.",
        )
        self.set_parameters({"policy": state["policy"], "policy.optimizer": state["critic_optimizer"]})
        self._first_size = self.acting.weight_size()
        self._critic.load_state_dict(state["critic"])
        self._solver.load_state_dict(state["provider"], self.device)
        self._horizon = Horizon(**state.get("horizon", {}))
        if (scale := self._experience.reward_scale) and state["returns"]:
            scale.gamma = LONG_GAMMA if self._horizon.is_long else scale.gamma
            scale.ret_rms.mean, scale.ret_rms.var, scale.ret_rms.count = state["returns"]
        self._course, self._is_masked = Course(**state["course"]), state["masked"]
        self.num_timesteps, self._n_updates = state["steps"], state["updates"]
        self.ep_info_buffer = deque(state["episodes"], self._stats_window_size)
        self.ep_success_buffer = deque(state["successes"], self._stats_window_size)
        if self.num_timesteps and self.seed is not None:
            self.set_random_seed(int(np.random.SeedSequence([self.seed, self.num_timesteps]).generate_state(1)[0]))

    def get_parameters(self) -> dict[str, dict]:
        self._critic.settle()
        return super().get_parameters()

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """As in SB3, and from a run too. A whole policy without statistics, such as PPO's, turns ours off."""
        self._critic.settle()
        given = load_path_or_dict
        parameters = dict(given) if isinstance(given, dict) else saving.parameters_in(given, device)
        if self._with_score and not self._n_updates and "log_std" in parameters.get("policy", ()):
            vars(self).update(self._with_score, _with_score={})  # these weights are of the score gradient's policy
            self._setup_model()
        if not isinstance(given, dict):
            saving.take_critic_activation(given, self)
        if state := parameters.pop("_provider_state", None):  # format 1
            self._solver.load_state_dict(state, self.device)
        super().set_parameters(parameters, exact_match, device)
        self._course.noise_target = None

    def save(
        self,
        path: str | Path | io.BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Save SB3's zip, with the whole state. An existing file is replaced only by a whole new one."""
        self.acting.spare_trained_weights(self._first_size)
        saving.save_zip(self, path, exclude, include)

    @classmethod
    def load(
        cls,
        path: str | Path | io.BufferedIOBase,
        env: GymEnv | str | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Open a run folder, a checkpoint, or a zip of ours or of SB3's PPO, A2C or TRPO.

        `kwargs` replace settings, and a `provider` among them starts afresh. A run keeps its environment.
        """
        return saving.load(cls, path, env, device, custom_objects, print_system_info, force_reset, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes worlds of its own."""
        is_batched = self._worlds not in (None, self.env)
        return vars(self) | ({"_worlds": None, "_last_obs": None} if is_batched else {})

    def _excluded_save_params(self) -> list[str]:
        parts = ("_solver", "_critic", "_course", "_experience", "_diagnosis", "_collector", "_worlds", "_source")
        return [*super()._excluded_save_params(), *parts, "_horizon", "_choose_device", "_with_score"]

    def _is_batched(self) -> bool:
        return bool(self._own_worlds) and self.recipe.n_envs > 1 and is_plain(self.rollout_buffer)

    def _random(self, purpose: str) -> np.random.Generator:
        """A stream that depends on the seed and the counters alone, so that resuming needs no more state."""
        return np.random.default_rng([self._entropy, self._n_updates, self.num_timesteps, *purpose.encode()])


class NPG(Agent):
    """Natural policy gradient: takes the step whose KL is `target_kl` to second order."""

    step_rule = FullStep


class TRPO(Agent):
    """Trust region policy optimization: cuts NPG's step until the measured KL is within `target_kl`."""

    step_rule = LineSearch


@contextmanager
def _threads_for(policy: ActorCriticPolicy) -> Iterator[None]:
    before = torch.get_num_threads()
    if sum(parameter.numel() for parameter in policy.parameters()) < _SMALL_POLICY:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
