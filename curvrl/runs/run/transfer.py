"""Starting a run from the weights and statistics of an earlier one."""

from curvrl.agents.agent import Agent
from curvrl.agents.files.transfer import ACTOR_SETTINGS, architecture_of
from curvrl.agents.recipe.rules import require_settings_of
from curvrl.errors import require
from curvrl.runs.run.config import TrainConfig


def shaped_like(earlier: Agent, config: TrainConfig) -> TrainConfig:
    """Return `config` with the network shapes of `earlier`. A critic that is given another shape starts afresh."""
    inherited = architecture_of(earlier)
    given = config.given()
    require(
        inherited["actor_activation"] and inherited["critic_activation"],
        f"{config.init_from} has layers that the command cannot build. Go on in Python, with TRPO.load.",
    )
    repeat = earlier.env_properties.action_repeat
    require(
        repeat == config.action_repeat or "action_repeat" in config.model_fields_set,
        f"{config.init_from} was trained with --action-repeat {repeat}. Give that flag, with this value or another.",
    )
    remedy = "A run keeps the gradient of --init-from. To change to {other}, take --imitate in its place."
    require_settings_of(inherited["gradient"], given, remedy)
    for name in ACTOR_SETTINGS:
        wanted = given.get(name, inherited[name])
        saved = inherited[name]
        require(wanted == saved, f"{name} is {wanted}, but the weights of {config.init_from} need {saved}.")
    return TrainConfig.parse({**config.model_dump(exclude_unset=True), **inherited, **given})
