"""The base class that presents a `Trainer` as an SB3 algorithm, with SB3's attributes, environment and state."""

import dataclasses
import math
import warnings
from collections import deque
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import torch
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import FloatSchedule, set_random_seed
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from curvrl.agents.acting.env_properties import EnvProperties
from curvrl.agents.acting.space_codec import encode_space
from curvrl.agents.algorithms.off_policy import OffPolicyLearner
from curvrl.agents.buffers.replay import ReplayBuffer
from curvrl.agents.collect.collector import has_masks, has_observed_masks
from curvrl.agents.goals.sampling import has_goal_keys
from curvrl.agents.natural_step.step import NaturalStep
from curvrl.agents.natural_step.steps import FullStep
from curvrl.agents.policy import normaliser
from curvrl.agents.policy.building import ALIASES, Blueprint
from curvrl.agents.policy.spaces import has_images, require_same_spaces
from curvrl.agents.recipe import rules
from curvrl.agents.recipe.settings import Recipe
from curvrl.agents.sb3 import arguments, vec_normalize
from curvrl.agents.sb3.buffer import make_buffer
from curvrl.agents.sb3.logs import EPISODE_TAG_PREFIXES
from curvrl.agents.sb3.own_env import OwnEnv, action_repeat_of, vectorised
from curvrl.agents.trainer import Trainer
from curvrl.envs.multiagent.roster import copy_count, roster_of
from curvrl.envs.source import Source
from curvrl.envs.worlds.actions import action_map
from curvrl.envs.worlds.foreign import has_attr, seed_if_possible
from curvrl.envs.worlds.normalisers import bypass_normalisers
from curvrl.errors import require
from curvrl.providers import Provider, make_provider
from curvrl.providers.registry import describe

_SETTINGS = Recipe.model_fields.keys() - {"n_envs"}
_SB3_ARGUMENTS = (
    "rollout_buffer_class",
    "rollout_buffer_kwargs",
    "stats_window_size",
    "tensorboard_log",
    "policy_kwargs",
    "verbose",
    "seed",
    "device",
)
#: Arguments that SB3's constructor requires. It is given zeros, since the recipe holds the real values.
_PLACEHOLDERS = (
    "learning_rate",
    "n_steps",
    "gamma",
    "gae_lambda",
    "ent_coef",
    "vf_coef",
    "max_grad_norm",
    "use_sde",
    "sde_sample_freq",
)
#: The agent's attributes that are set after its constructor, and must not be saved as if they were the user's.
_LATER_ATTRIBUTES = (
    *("trainer", "env_properties", "observation_space", "action_space", "n_envs", "rollout_buffer", "_own_attributes"),
    *("source", "_run", "_saved_recipe", "_shown_policy", "_lacks_replay", "_blueprint", "_makes_envs", "_session"),
    *("learner_class", "reward_per_step", "_critic_provider", "_critic_heads"),
)
_SAVED_EPISODE_KEYS = ("r", "l", "t", *EPISODE_TAG_PREFIXES)  # a Monitor may add arbitrary others, which are not saved


class Algorithm(OnPolicyAlgorithm):
    """Owns the trainer, and exposes its settings, policy and counters as the attributes that SB3 expects."""

    policy_aliases: ClassVar = ALIASES
    step_rule: ClassVar[type[FullStep]]
    trainer: Trainer
    env_properties: EnvProperties
    planned_steps: int | None = None
    source: Source | None = None  # of an environment that is made when it is first needed
    learner_class: type[OffPolicyLearner] | None = None
    reward_per_step: float | None = None  # the mean over the newest rollout
    _critic_provider: Provider | None = None  # if the user gave an instance
    _critic_heads: Mapping[str, int] | None = None  # of a saved learner_class, so that acting does not need the class
    _saved_recipe: Recipe | None = None
    _shown_policy: Any = None
    _lacks_replay = False
    _run: Mapping[str, Any] = MappingProxyType({})  # the config of the run that it was opened from

    def __init__(self, policy: Any, env: Any, passed_arguments: dict[str, Any], settings: dict[str, Any]) -> None:
        """Check and store the settings. `passed_arguments` has those of the agent's constructor that are not None."""
        sb3_arguments = {name: passed_arguments[name] for name in _SB3_ARGUMENTS if name in passed_arguments}
        placeholders: dict[str, Any] = dict.fromkeys(_PLACEHOLDERS, 0)
        super().__init__(ActorCriticPolicy, None, **placeholders, **sb3_arguments, _init_setup_model=False)  # type: ignore[arg-type]
        recipe_arguments = {
            name: value
            for name, value in passed_arguments.items()
            if name in (*Recipe.model_fields, "cg_damping", "cg_max_steps")
        }
        if env is not None:
            self._init_env(env, settings)
        self.learner_class = arguments.checked_learner_class(passed_arguments.get("learner_class"))
        self.policy_kwargs, policy_settings = arguments.split_policy_kwargs(
            self.policy_kwargs, settings | recipe_arguments
        )
        given: dict[str, Any] = settings | recipe_arguments | policy_settings
        if self.learner_class:
            given["gradient"] = "pathwise"
        require(
            not self.learner_class or settings.get("gradient") != "score",
            "learner_class replaces the off-policy learner, so the gradient cannot be score.",
        )
        self._given = Recipe.parse(arguments.to_settings(given, self.n_envs if env is not None else 1)).given()
        if isinstance(critic_provider := given.get("critic_provider"), Provider):
            self._critic_provider = make_provider(critic_provider, given.get("critic_provider_options"))
            self._given["critic_provider_options"] = (describe(critic_provider) or ("", {}))[1]
        self._policy = policy
        self._provider = passed_arguments["provider"]
        self._chooses_device = passed_arguments["device"] == "auto"
        self.planned_steps = planned = passed_arguments.get("planned_steps")
        require(planned is None or planned >= 1, f"planned_steps must be positive, not {planned}.")
        if env is not None:
            require(
                self.env_properties.has_goals or not settings.get("replay_buffer_class"),
                "HerReplayBuffer needs achieved_goal and desired_goal in the observation, and compute_reward.",
            )
        self._own_attributes = {*vars(self), *_LATER_ATTRIBUTES}  # any other attribute is the user's, and is saved

    @property
    def recipe(self) -> Recipe:
        """The settings, which `policy_kwargs` override. Each is also an attribute. None means adapted in the run."""
        name, options = describe(self.trainer.natural_step.provider) or (
            self.trainer.recipe.provider,
            self.trainer.recipe.provider_options,
        )
        return self.trainer.recipe.model_copy(update={"provider": name, "provider_options": options})

    def __getattr__(self, name: str) -> Any:
        """Read a setting of the recipe as an attribute."""
        attributes = vars(self)
        if name not in _SETTINGS or "_given" not in attributes:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if "trainer" not in attributes:
            return attributes["_provider"] if name == "provider" else getattr(Recipe.parse(attributes["_given"]), name)
        trainer = self.trainer
        value = getattr(self.recipe if name == "provider_options" else self.trainer.recipe, name)
        if name == "provider":
            return trainer.natural_step.provider
        if name == "n_steps":  # per environment that the user sees
            return value * trainer.recipe.n_envs // self.n_envs
        if value is not None or (name == "final_gamma" and trainer.recipe.gamma is not None):
            return value
        defaults = rules.defaults(trainer.recipe, trainer.task) | {"log_std_init": trainer.scheduler.first_log_std}
        return defaults.get(name) if name in rules.FOLLOWING_THE_RUN else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _SETTINGS:
            super().__setattr__(name, value)
        elif "trainer" in vars(self):
            self.change({name: value})
        elif "_given" in vars(self):  # before that, SB3's constructor is setting placeholders, which are dropped
            self._given |= Recipe.parse(arguments.to_settings({name: value}, 1)).given()
            self._provider = value if name == "provider" else self._provider

    def change(self, given: dict[str, Any]) -> None:
        """Replace settings. Another provider starts afresh, with the options that a new agent would give it."""
        trainer = self.trainer
        changes = arguments.to_settings(given, self.n_envs)
        recipe = trainer.recipe
        provider = given.get("provider", trainer.natural_step.provider)
        differing = {name: value for name, value in changes.items() if value != getattr(recipe, name, None)}
        rules.require_settings_of(
            str(recipe.gradient), differing, 'For that, make a new agent with gradient="{other}".'
        )
        if "n_steps" in changes and "n_envs" not in changes and self.n_envs < recipe.n_envs:
            changes |= arguments.split_samples(changes["n_steps"], recipe.n_envs, min(recipe.n_steps or 1, 128))
        require(self._makes_envs or changes.get("n_envs", self.n_envs) == self.n_envs, "n_envs is the environment's.")
        if "provider" in changes:
            base_settings = {name: getattr(recipe, name) for name in ("gradient", "preset", "use_sde")}
            base_settings["provider"] = changes["provider"]
            options = changes.get("provider_options", {})
            if not isinstance(provider, Provider):
                options = rules.resolve(base_settings, trainer.task).provider_options | options
            changes["provider_options"] = options
            trainer.natural_step.use(make_provider(provider, changes["provider_options"]))
        elif "provider_options" in changes:
            changes["provider_options"] = self.recipe.provider_options | changes["provider_options"]
            state = trainer.natural_step.state_dict()
            trainer.natural_step.use(make_provider(self.recipe.provider, changes["provider_options"]))
            trainer.natural_step.load_state_dict(state, self.device)
        if "provider" in given:
            self._provider = provider
        trainer.recipe = recipe.changed(changes)
        if "cost_limit" in differing:
            trainer.cost_limit.cancel_calibration()
        trainer.buffer.buffer_size = trainer.buffer.buffer_size and trainer.recipe.replay_size

    @property  # type: ignore[override]
    def policy(self) -> ActorCriticPolicy:
        return self.trainer.policy.network if self._shown_policy is None else self._shown_policy

    @policy.setter
    def policy(self, module: Any) -> None:
        """Accept a wrapped policy, as from `torch.compile`. Updates need second derivatives, and use the inner one."""
        network = next(child for child in module.modules() if isinstance(child, ActorCriticPolicy))
        self._shown_policy = module
        self.trainer.policy = dataclasses.replace(self.trainer.policy, network=network)

    @property
    def lr_schedule(self) -> Any:
        return FloatSchedule(self.learning_rate)

    @lr_schedule.setter
    def lr_schedule(self, schedule: Any) -> None:
        self.learning_rate = schedule

    @property
    def replay_buffer(self) -> ReplayBuffer | None:
        """None for the on-policy learner. SB3's `CheckpointCallback` asks for this before it saves one."""
        return self.trainer.buffer if self.trainer.buffer.buffer_size else None

    def get_parameters(self) -> dict[str, dict]:
        network = self.trainer.policy.network
        return {"policy": network.state_dict(), "policy.optimizer": network.optimizer.state_dict()}

    def _setup_lr_schedule(self) -> None:
        """Do nothing: assigning `learning_rate` takes effect at once."""

    def _setup_model(self) -> None:
        """Resolve the recipe, and build the policy, the trainer and the rollout buffer."""
        saved = self._saved_recipe
        hidden_size = saved.memory if saved else self._given.get("memory", 0)
        convolutions = bool(saved.convolutions) if saved else self._given.get("convolutions")
        spaces = self.observation_space, self.action_space
        learner_class = self.learner_class or OffPolicyLearner
        blueprint = self._blueprint = dataclasses.replace(
            Blueprint.of(self._policy, self.policy_kwargs, hidden_size, convolutions, *spaces),
            critic_heads=self._critic_heads or learner_class.auxiliary_heads,
        )
        task = blueprint.task(self.env_properties.has_goals, self.rollout_buffer_class is not None)
        env_properties = self.env_properties
        task = dataclasses.replace(
            task, is_simultaneous=env_properties.is_simultaneous, takes_turns=env_properties.takes_turns
        )
        recipe = self._saved_recipe or arguments.resolve(self._given, blueprint, task, self.env)  # type: ignore[arg-type]
        if isinstance(self._provider, Provider):
            make_provider(
                self._provider, self._given.get("provider_options")
            )  # raises if options come with an instance
            recipe = recipe.model_copy(update={"provider_options": {}})
        require(
            recipe.n_envs * (recipe.n_steps or 0) > recipe.sub_sampling_factor or not recipe.normalize_advantage,
            "An update needs at least 2 samples. Raise n_steps, which is the length of a rollout. "
            "For SAC's n-step returns, set gae_lambda instead.",
        )
        if self._chooses_device and not (has_images(self.observation_space) or task.encoder == "frame"):
            self.device = torch.device("cpu")
        vars(self).pop("trainer", None)
        self._seed_generators(self.seed)
        log_std_init = (
            rules.defaults(recipe, task)["log_std_init"] if recipe.log_std_init is None else recipe.log_std_init
        )
        policy = blueprint.build(recipe, log_std_init, self.device, self._critic_provider)
        provider = make_provider(self._provider, recipe.provider_options)
        recipe = recipe.model_copy(
            update={"normalize_observations": policy.normaliser is not None, "memory": policy.state_size}
        )
        self.trainer = Trainer(recipe, task, policy, NaturalStep(provider, self.step_rule), learner_class)
        self.policy_class = blueprint.kind
        self._shown_policy = None
        self.trainer.seed = self.trainer.seed if self.seed is None else self.seed
        self.rollout_buffer = make_buffer(
            self.rollout_buffer_class, self.rollout_buffer_kwargs, self.trainer, self.n_steps, self.n_envs
        )
        if self.env is not None:
            self._attach_env(self.env)

    def _init_env(self, env: Any, settings: Mapping[str, Any]) -> None:
        """Take the spaces and the number of environments from the constructor's `env`."""
        given = Recipe.parse({name: settings[name] for name in ("n_envs", "critic_only") if name in settings})
        self.env = wrapped = vectorised(env, n_envs=given.n_envs, critic_only=given.critic_only)
        self.observation_space = wrapped.observation_space
        self.action_space = wrapped.action_space
        self.n_envs = copy_count(wrapped)
        untransposed = wrapped.venv if type(wrapped).__name__ == "VecTransposeImage" and wrapped is not env else wrapped  # type: ignore[attr-defined]
        has_goals = has_goal_keys(self.observation_space) and has_attr(wrapped, "compute_reward")
        has_goals &= roster_of(wrapped) is None
        self.env_properties = EnvProperties(untransposed.observation_space, has_goals=has_goals)
        self.env_properties.note_agents(wrapped)
        self._makes_envs = OwnEnv.behind(wrapped) is not None

    def get_env(self) -> VecEnv | None:
        """Return the VecEnv. For an id it is one environment, whose `set_attr` and `env_method` reach the batch too."""
        if self.env is None and self.source is not None:
            self.set_env(self.source)
            self.trainer.has_new_env = False
        return self.env

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Set the environment as in SB3. It accepts every kind of `env` that the constructor does."""
        if isinstance(env, str) and self.trainer.recipe.n_envs == 1 and (previous := OwnEnv.behind(self.env)):
            previous.close()  # it may be a device that takes one connection
        recipe = self.trainer.recipe
        wrapped = vectorised(env, self.env_properties.action_repeat, recipe.n_envs, recipe.critic_only)
        n_copies = copy_count(wrapped)
        require_same_spaces(self, wrapped, has_normaliser_space=self.env_properties.has_normaliser_space)
        if self._makes_envs and not OwnEnv.behind(wrapped):  # keep the number of samples per update
            rollout_shape = {"n_envs": n_copies, "n_steps": math.ceil(self.n_steps / n_copies)}
            self.trainer.recipe = recipe.changed(rollout_shape)
        elif self.env is None and not OwnEnv.behind(wrapped):
            self.trainer.recipe = recipe.changed({"n_envs": n_copies})
        if self.env is None or self._makes_envs or OwnEnv.behind(wrapped):
            self.n_envs = n_copies
        assert n_copies == self.n_envs, (
            f"The model has {self.n_envs} environments. For {n_copies}, use load(path, env)."
        )  # as in SB3
        if wrapped is not self.env:
            self.trainer.has_new_env = True
        self._attach_env(wrapped)
        if force_reset or self.env is not wrapped:
            self._last_obs = None
        self.env = wrapped
        self._makes_envs = OwnEnv.behind(wrapped) is not None

    def _attach_env(self, env: VecEnv) -> None:
        """Record `env`'s properties, and have observations normalised once, by the statistics used in training."""
        env_properties = self.env_properties
        statistics = self.env_properties.outer if self.env is None else vec_normalize.statistics_of(self.env)
        wrapper = self._vec_normalize_env = unwrap_vec_normalize(env)
        if statistics and wrapper and statistics["observations"] is not None and env is not self.env:
            vec_normalize.restore_statistics(statistics, wrapper)
        elif statistics and not wrapper and statistics["observations"] is None:
            warnings.warn(
                "This model was trained inside a VecNormalize whose statistics it lacks. "
                "Wrap the environment in that one, with VecNormalize.load.",
                stacklevel=3,
            )
        elif statistics and not wrapper:
            self.take_statistics(statistics)
        if (policy_normaliser := self.trainer.policy.normaliser) and wrapper and wrapper.norm_obs:
            require(
                not 0 < policy_normaliser.count < math.inf,
                "This policy normalises its observations itself. Give it the environment without a normaliser.",
            )
            policy_normaliser.load_state_dict(policy_normaliser.pass_through())
        self.trainer.policy = dataclasses.replace(
            self.trainer.policy, vec_normalize=vec_normalize.OuterWrappers(env).normaliser
        )
        self.bypass_normalisers(env)
        env_properties.action_repeat = action_repeat_of(env)
        env_properties.mask_is_observed = has_observed_masks(env)
        env_properties.is_masked |= env_properties.mask_is_observed or has_masks(env, self.trainer.policy.parts)
        metadata: dict[str, Any] = getattr(env.unwrapped, "metadata", {})
        if "curvrl_robot" in metadata:  # the VecEnv's copy of the metadata misses changes made by set_attr
            metadata = env.get_attr("metadata", 0)[0]
        env_properties.outer = None
        env_properties.actions = action_map(env)
        env_properties.robot = metadata.get("curvrl_robot")
        env_properties.note_agents(env)
        if own_env := OwnEnv.behind(env):
            own_env.seed(self.trainer.seed)

    def bypass_normalisers(self, env: VecEnv) -> None:
        """Turn off Gymnasium's normalising wrappers where the agent does the same normalisation."""
        policy_normaliser = self.trainer.policy.normaliser
        bypassed = bypass_normalisers(
            env,
            policy_normaliser is not None and bool(policy_normaliser.count.isfinite()),
            self.trainer.recipe.normalize,
        )
        self.env_properties.has_normaliser_space |= "observations" in bypassed

    def take_statistics(self, saved: dict[str, Any]) -> None:
        """Move a VecNormalize's `saved` statistics into the policy, which then takes raw observations."""
        trainer = self.trainer
        if saved["observations"] != {}:
            converted = vec_normalize.as_normaliser(saved, trainer.policy)
            require(
                saved["frames"] == 1, "This model was trained in a VecFrameStack around a VecNormalize, and needs both."
            )
            if trainer.policy.normaliser is None:
                normaliser.attach(trainer.policy.network)
            trainer.policy.network.load_state_dict(normaliser.in_policy(converted.state_dict()), strict=False)
            trainer.policy = dataclasses.replace(trainer.policy, vec_normalize=None)
        if saved["returns"] and not trainer.recipe.normalize:  # the critic was fitted to scaled rewards
            trainer.learner.multiply_reward_unit(math.sqrt(saved["returns"][1]))
        trainer.recipe = trainer.recipe.model_copy(
            update={"normalize_observations": trainer.policy.normaliser is not None, "normalize": True}
        )
        self.env_properties.outer = None

    def set_random_seed(self, seed: int | None = None) -> None:
        self._seed_generators(seed)
        if seed is not None and "trainer" in vars(self):
            self.trainer.seed = seed

    def _seed_generators(self, seed: int | None) -> None:
        """As SB3's `set_random_seed`, which fails on a VecEnv that takes no seed."""
        if seed is None:
            return
        set_random_seed(seed, using_cuda=self.device.type == "cuda")
        self.action_space.seed(seed)
        if self.env is not None:
            seed_if_possible(self.env, seed)

    def state_dict(self) -> dict[str, Any]:
        """Return the agent's weights, statistics and counters, as tensors and plain values."""
        env_properties = dict(vars(self.env_properties))
        if env_properties["actions"] and "space" in env_properties["actions"]:
            env_properties["actions"] = env_properties["actions"] | {
                "space": encode_space(env_properties["actions"]["space"])
            }
        return self.trainer.state_dict() | {
            "steps": self.num_timesteps,
            "replayed": self.trainer.buffer.total if self.trainer.buffer.buffer_size else 0,
            "spaces": [encode_space(env_properties.pop("raw_space")), encode_space(self.action_space)],
            "surroundings": env_properties
            | ({} if self.env is None else {"outer": vec_normalize.statistics_of(self.env)}),
            "episodes": [
                {key: episode[key] for key in _SAVED_EPISODE_KEYS if key in episode}
                for episode in self.ep_info_buffer or ()
            ],
            "successes": list(self.ep_success_buffer or ()),
        }

    def _load_state(self, state: dict[str, Any]) -> None:
        self.trainer.load_state_dict(state)
        self.num_timesteps = int(state["steps"])
        self._n_updates = self.trainer.updates
        self._last_obs = None
        self.ep_info_buffer = deque(state["episodes"], self._stats_window_size)
        self.ep_success_buffer = deque(state["successes"], self._stats_window_size)
        if self.num_timesteps and self.seed is not None:
            self.set_random_seed(int(np.random.SeedSequence([self.seed, self.num_timesteps]).generate_state(1)[0]))
