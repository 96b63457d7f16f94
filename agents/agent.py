"""NPG and TRPO as Stable-Baselines3 algorithms. Both are thin interfaces to one `Trainer`."""

import io
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.vec_env import VecEnv

from curvrl.agents.acting.in_env import predict_in_env
from curvrl.agents.acting.predicting import Query
from curvrl.agents.algorithms.off_policy import OffPolicyLearner
from curvrl.agents.files import documents, loading, replay
from curvrl.agents.files.archive import FORMAT
from curvrl.agents.files.migrate import migrate
from curvrl.agents.natural_step.steps import FullStep, LineSearch
from curvrl.agents.policy.predicting import run_policy
from curvrl.agents.sb3 import logs
from curvrl.agents.sb3.algorithm import Algorithm
from curvrl.agents.sb3.buffer import take_samples
from curvrl.agents.sb3.session import Collection, Session
from curvrl.errors import require
from curvrl.providers import Provider


class Agent(Algorithm):
    """The arguments are those of sb3-contrib's TRPO, in its order. None leaves a setting to the recipe.

    Args:
        policy: `MlpPolicy`, the recurrent `MlpLstmPolicy`, their counterparts for images, or a class of your own.
        env: an environment of Gymnasium's or PettingZoo's, or a vector of them. Or an id or a function, from which the
            agent makes a batch of environments.
        n_steps: the steps of each environment in one update. With an id and no `n_envs`, the total over the batch,
            except for a PettingZoo `ParallelEnv`.
        target_kl: bounds the joint KL(old, new), summed over the action's dimensions. A number, or a function of
            the progress that remains, from 1 to 0.
        cg_damping, cg_max_steps: short for the provider options `damping` and `max_steps`.
        device: `auto` takes a GPU only for image observations.
        provider: a name, `module:Class` or an instance of `Provider`.
        planned_steps: the length of a run that takes several calls of `learn`, for its schedules to span.
        learner_class: a subclass of `OffPolicyLearner`, with losses or targets of your own.
        settings: any other setting of the recipe, such as `preset`.
    """

    _session: Session | None = None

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
        learner_class: type[OffPolicyLearner] | None = None,
        **settings: Any,
    ) -> None:
        passed_arguments = {name: value for name, value in locals().items() if value is not None}
        super().__init__(policy, env, passed_arguments, settings)
        if _init_setup_model:
            self._setup_model()

    @property
    def collection(self) -> Collection:
        """How rollouts are collected, and why, given the callbacks of the last `learn`. Print it."""
        env = None if self._makes_envs and self.trainer.recipe.n_envs > 1 else self.env
        reader = self._session.reader if self._session else None
        return Collection.plan(env, self.trainer.policy, reader, self.env_properties.takes_turns)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train as in SB3. The schedules span a first call, and are open-ended in later calls or without a reset."""
        name = tb_log_name or type(self).__name__
        iteration = 0
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, name, progress_bar
        )
        assert self._session is not None
        with self._session.running(
            is_private=all(getattr(type(self), hook) is getattr(Agent, hook) for hook in ("train", "collect_rollouts"))
        ):
            callback.on_training_start(locals(), globals())
            while self.num_timesteps < total_timesteps:
                if not self.collect_rollouts(self._session.envs, callback, self.rollout_buffer, self._session.n_steps):
                    break
                iteration += 1
                self._update_current_progress_remaining(min(self.num_timesteps, total_timesteps), total_timesteps)
                self.train()
                if log_interval and (iteration % log_interval == 0 or self.num_timesteps >= total_timesteps):
                    logs.dump(self, iteration)
        callback.on_training_end()
        return self

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, BaseCallback]:
        require(self.get_env() is not None, "The agent has no environment. Give one to load, or call set_env.")
        trainer = self.trainer
        was_reset = reset_num_timesteps or self._last_obs is None
        if reset_num_timesteps:
            trainer.scheduler.earlier_steps += self.num_timesteps
        total, callback = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        trainer.begin(self.num_timesteps, total, reset_num_timesteps and not trainer.updates, self.planned_steps)
        previous_collection = self._session and self.collection
        self._session = Session(self, callback, was_reset)
        if self.verbose >= 1 and self.collection != previous_collection:
            print(f"Collecting {self.collection}.")
        return total, callback

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        assert self._session is not None, "Call _setup_learn first."
        return self._session.collect(
            callback, rollout_buffer, n_rollout_steps * env.num_envs // self._session.envs.num_envs
        )

    def train(self) -> None:
        """Update the actor and the critic from the last rollout."""
        if self._session and self._session.view:
            self._session.view.apply_edits()
            self._session.view = None
        elif not self.trainer.buffer.recent:  # the user has filled the buffer
            take_samples(self.rollout_buffer, self.trainer)
        outcome = self.trainer.update()
        self._n_updates = self.trainer.updates
        logs.record_update(self, self.trainer, outcome)

    def imitate(self, source: Any, steps: int | None = None) -> Self:
        """Clone logged steps, or anything with SB3's `predict`, which is queried for `steps` steps."""
        from curvrl.agents.imitation.imitate import imitate

        imitate(self, source, steps)
        return self

    def add_transitions(self, source: Any) -> Self:
        """Add logged steps, in any format that `imitate` reads, to the replay buffer. Nothing is cloned."""
        from curvrl.agents.imitation.offline import add_transitions

        add_transitions(self, source)
        return self

    def learn_offline(self, gradient_steps: int) -> Self:
        """Learn from the replay buffer alone, for so many steps of the critic. The environment is not used.

        It clones the buffer's actions, and then maximises Q within `offline_kl` of that clone.
        """
        from curvrl.agents.imitation.offline import learn_offline

        learn_offline(self, gradient_steps)
        return self

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Return actions for one observation or a batch, in the environment's units and allowed by any masks.

        For a PettingZoo `ParallelEnv`, a dict of observations by agent gives a dict of actions by agent.
        """
        policy = self.trainer.policy
        query = Query(observation, state, episode_start, deterministic, action_masks)
        return predict_in_env(policy.interface, self.env_properties, partial(run_policy, policy), query)

    def export(self, path: str | Path) -> None:
        """Write an ONNX file that gives `predict`'s deterministic actions for a batch of raw observations."""
        loading.export(self, Path(path))

    def state_dict(self) -> dict[str, Any]:
        """Return the agent's weights, statistics and counters, as tensors and plain values."""
        return super().state_dict() | {"format": FORMAT}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a state from `state_dict`. New episodes start, which differ from those that the run began with."""
        config = dict(self.recipe) | {"log_std_init": self.log_std_init}
        self._load_state(migrate(state.get("format", 2), {"config": config, "agent": state}, lambda _: [])["agent"])

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """Load weights as in SB3, or from a run. A full policy without statistics (PPO's) turns our normaliser off."""
        loading.set_parameters(self, load_path_or_dict, exact_match)

    def save(
        self,
        path: str | Path | io.BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Save a zip with the whole state except the replay buffer. An existing file is replaced atomically."""
        documents.write_model(self, path, list(exclude or ()), list(include or ()))

    def save_replay_buffer(self, path: str | Path | io.BufferedIOBase) -> None:
        """Save the off-policy learner's replay buffer, which `save` leaves out. The file holds no pickle."""
        replay.save_buffer(self.trainer, path)

    def load_replay_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """Replace the replay buffer by one from `save_replay_buffer`. Its unfinished episodes are never continued."""
        replay.load_buffer(self.trainer, path)
        self._lacks_replay = False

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
        return loading.load(cls, path, env, device, custom_objects or {}, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the session and the last observation, since a copy makes its own environments."""
        return vars(self) | {"_session": None, "_last_obs": None}


class NPG(Agent):
    """Natural policy gradient: takes the step whose KL is `target_kl` to second order."""

    step_rule = FullStep


class TRPO(Agent):
    """Trust region policy optimization: cuts NPG's step until the measured KL is within `target_kl`."""

    step_rule = LineSearch
