"""The settings of a training run: the agent's recipe, the environment, and run-only settings such as its length."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from curvrl.agents.files.migrate import migrate_config
from curvrl.agents.recipe.settings import Recipe
from curvrl.common.settings import DEVICE_PATTERN
from curvrl.envs.source import Source

#: Settings that say where a run executes. They are not part of the experiment.
PLACEMENT = ("workers", "device")
#: Settings that name logged steps or a teacher.
DATA_SOURCES = ("imitate", "add_transitions")


class _Run(Source):
    algo: Literal["trpo", "npg"] = "trpo"
    """The agent."""
    steps: NonNegativeInt = 1_000_000
    """Environment steps in all, rounded up to whole updates. It may be 0 with logged steps or a teacher."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The same seed repeats the run."""
    init_from: str | None = None
    """Start from the weights and statistics of a run folder, a checkpoint, or a zip of ours or of PPO, A2C or TRPO."""
    reset_noise: bool = False
    """With --init-from, start the action noise at log_std_init, and not as narrow as it had become."""
    imitate: str | None = None
    """First clone a file of logged steps, a Minari data set, a saved model, or module:NAME with SB3's predict."""
    add_transitions: str | None = None
    """First add a file of logged steps, or a Minari data set, to the replay buffer. Nothing is cloned."""
    learn_offline: NonNegativeInt = 0
    """Gradient steps of the critic on the logged steps alone, before training in the environment."""
    keep_every: NonNegativeInt = 0
    """Steps between checkpoints that are kept. With 0, only the latest and the best are."""
    eval_every: NonNegativeInt = 0
    """Steps between evaluations, which then choose the best checkpoint. With 0, only at the end."""
    eval_episodes: NonNegativeInt = 10
    """Episodes in each evaluation; 0 for none."""
    device: str = Field("auto", pattern=DEVICE_PATTERN)
    """auto, cpu or cuda. auto takes a GPU only for image observations."""


class TrainConfig(Recipe, _Run):
    n_envs: int = Field(16, ge=1, le=4096)
    """Copies of the environment. With 1, no command opens a second, so it may be a real device."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_older_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        return migrate_config(values)

    @model_validator(mode="after")
    def _require_data_source(self) -> Self:
        if not (self.imitate or self.add_transitions):
            if self.learn_offline:
                raise ValueError("learn_offline needs logged steps. Give them with --add-transitions")
            if not self.steps:
                raise ValueError("steps cannot be 0 without --add-transitions or --imitate")
        return self
