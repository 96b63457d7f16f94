"""Starting and resuming a run. Modules that need torch are imported late, while the workers start."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from curvrl import agents
from curvrl.agents.recipe.presets import preset
from curvrl.common.events import discard_after
from curvrl.common.exact import differing
from curvrl.envs.making.origins import local_data, local_path, local_teacher
from curvrl.envs.source import is_same_name, trust_env
from curvrl.errors import TrainingError, UserError, require
from curvrl.runs.run.config import PLACEMENT, TrainConfig
from curvrl.runs.run.config_file import read_settings, write_settings
from curvrl.runs.run.folder import BEST, CONFIG, LATEST, Status, locked, require_empty
from curvrl.runs.run.given import NAMES, resumed_settings
from curvrl.runs.run.stopping import Stopper

if TYPE_CHECKING:
    from curvrl.agents.agent import Agent

Report = Callable[[Status], None]
_CHANGEABLE = ("steps", "keep_every", *PLACEMENT)


def start(config: TrainConfig, folder: Path, report: Report = lambda _: None) -> Status:
    """Train into a new folder. The status is not `finished` if a signal stopped the run."""
    require_empty(folder)
    # The agent is built before the lock creates the folder, so that a mistake leaves no folder.
    with Stopper() as stopper, _new_agent(config) as agent, locked(folder):
        require_empty(folder)
        return _train(agent, config, folder, report, stopper)


def resume(folder: Path, changes: Mapping[str, Any], report: Report = lambda _: None) -> Status:
    """Resume from the latest checkpoint. `changes` and edits to the config file may alter only `_CHANGEABLE`."""
    for name in changes:
        require(
            name in (*_CHANGEABLE, *NAMES),
            f"A resumed run keeps its {name}. Start a new run with --init-from to change it.",
        )
    require((folder / CONFIG).exists() or (folder / LATEST).exists(), f"{folder} is not a run folder.")
    with Stopper() as stopper, locked(folder):
        status = Status.read(folder)
        if not (folder / LATEST).exists():
            require(
                status.steps == 0 and not (folder / BEST).exists(),
                f"{folder} has lost its {LATEST}.{_recovery_advice(folder)}",
            )
            config = TrainConfig.parse(resumed_settings(read_settings(folder / CONFIG), changes, folder))
            with _new_agent(config) as agent:
                discard_after(folder, -1)
                return _train(agent, config, folder, report, stopper)
        trust_env(changes)
        try:
            checkpoint = _read_checkpoint(folder / LATEST, changes.get("env"))
        except UserError as error:
            raise UserError(f"{error}{_recovery_advice(folder) if error.__cause__ else ''}") from None
        saved = {**checkpoint["config"], **_config_edits(folder, checkpoint.get("written", checkpoint["config"]))}
        config = TrainConfig.parse(resumed_settings(saved, changes, folder))
        steps_done = checkpoint["steps"]
        if config.steps <= steps_done == status.steps and status.finished:
            return status
        best_score = _best_score(folder)  # before the environments, as a checkpoint of format 1 opens its own
        with _resumed_agent(config, checkpoint, folder) as agent:
            discard_after(folder, steps_done)
            return _train(agent, config, folder, report, stopper, checkpoint["seconds"], best_score)


def may_need_device(runs: Sequence[Mapping[str, Any]]) -> bool:
    """Whether a run with any of these settings is given one environment, or takes that from its --init-from."""
    if any(settings.get("n_envs") == 1 for settings in runs):
        return True
    inheriting = [settings for settings in runs if settings.get("init_from") and "n_envs" not in settings]
    for path, env in {(settings["init_from"], settings["env"]) for settings in inheriting}:
        with suppress(OSError, UserError):  # the run itself reports a file that it cannot start from
            if _trained_alone_on(_open_agent(path), env):
                return True
    return False


@contextmanager
def _new_agent(config: TrainConfig) -> Iterator["Agent"]:
    """Build the environments, which close on exit, and a new agent with the weights and data to start from."""
    # Before the environments: a checkpoint of format 1 opens its own, to read the spaces.
    earlier = _open_agent(config.init_from) if config.init_from else None
    with closing(config.make_envs(_env_count(config, earlier), config.seed)) as env:
        from curvrl.agents.files.transfer import transfer_weights
        from curvrl.agents.imitation.offline import offline_learner
        from curvrl.runs.run.transfer import shaped_like

        settings = (shaped_like(earlier, config) if earlier else config).given()
        agent_class, device = _agent_class_and_device(config, env)
        planned_steps = config.steps or None
        agent = agent_class("CnnPolicy", env, seed=config.seed, device=device, planned_steps=planned_steps, **settings)
        if earlier:
            transfer_weights(earlier, agent, needs_all=False, keeps_noise=not config.reset_noise)
        if config.add_transitions:
            agent.add_transitions(local_data(config.add_transitions))
        if config.imitate:
            agent.imitate(local_teacher(config.imitate))
        if config.learn_offline:
            offline_learner(agent)  # so that a refusal comes before the run has a folder
        yield agent


def _open_agent(path: str) -> "Agent":
    from curvrl.runs.policy import open_model

    return open_model(local_path(path))[0]


def _env_count(config: TrainConfig, earlier: "Agent | None") -> int:
    """The number of environments of a new run, which starts from the weights of `earlier` if that is given."""
    if count := config.given().get("n_envs"):
        return count
    if earlier and _trained_alone_on(earlier, config.env):
        return 1
    return preset(config.preset, config.provider, False).get("n_envs", config.n_envs)


def _trained_alone_on(agent: "Agent", env: str) -> bool:
    """Whether the agent trained on a single copy of `env`, which may therefore be a real device."""
    return agent.source is not None and agent.recipe.n_envs == 1 and is_same_name(agent.source.env, env)


@contextmanager
def _resumed_agent(config: TrainConfig, checkpoint: dict[str, Any], folder: Path) -> Iterator["Agent"]:
    from curvrl.agents.files.loading import load_document

    with closing(config.make_envs(config.n_envs, config.seed)) as env:
        agent_class, device = _agent_class_and_device(config, env)
        document = checkpoint | {"config": config.plain()}
        agent = load_document(agent_class, document, folder / LATEST, env, device, {"planned_steps": config.steps})
        agent.trainer.has_new_env = False
        yield agent


def _agent_class_and_device(config: TrainConfig, env: Any) -> tuple[type["Agent"], Any]:
    from curvrl.agents.policy.spaces import check_spaces, has_images
    from curvrl.common.devices import choose_device

    check_spaces(env.observation_space, env.action_space)
    agent_class = {"trpo": agents.TRPO, "npg": agents.NPG}[config.algo]
    return agent_class, choose_device(config.device, has_images(env.observation_space))


def _train(
    agent: "Agent",
    config: TrainConfig,
    folder: Path,
    report: Report,
    stopper: Stopper,
    seconds_before: float = 0.0,
    best_score: Any = None,
) -> Status:
    from curvrl.runs.run.recorder import Recorder

    # Write out every default, so that the config means the same in later versions.
    config = config.model_copy(update=dict(agent.recipe))
    settings = config.plain()
    if not (folder / CONFIG).exists() or differing(TrainConfig.parse(read_settings(folder / CONFIG)).plain(), settings):
        write_settings(folder / CONFIG, settings)
    with closing(Recorder(agent, config, folder, report, stopper, seconds_before, best_score)) as recorder:
        try:
            recorder.learn_offline()
            recorder.save()
            if config.steps:  # even a `learn` of no steps resets the environments
                agent.learn(config.steps - agent.num_timesteps, recorder, reset_num_timesteps=False)
            status = recorder.save() if stopper.is_stopping else recorder.finish()
        except (KeyboardInterrupt, TrainingError):
            if not stopper.is_stopping:  # a signal to the whole process group ends the workers too
                raise
            status = recorder.save()
    status.write(folder)
    report(status)
    return status


def _config_edits(folder: Path, written: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that the user has edited in the config file since the checkpoint, if they may change."""
    if not (path := folder / CONFIG).exists():
        return {}
    remedy = "Undo that, or delete the file: the checkpoint holds the settings."
    try:
        in_file = read_settings(path)
        before = TrainConfig.parse(written).plain()
        after = TrainConfig.parse({**written, **in_file}).plain()
    except UserError as error:
        raise UserError(f"{path} has been edited or damaged. {remedy}\n{error}") from None
    edits = {name: after[name] for name in differing(before, after) if name != "code"}
    for name in edits:
        require(
            name in _CHANGEABLE,
            f"{name} has been edited in {path}, but a resumed run keeps it. {remedy}\n"
            f"To go on with the edit, start a new run: curvrl train --config {path} --init-from {folder}",
        )
    return edits


def _read_checkpoint(path: Path, env: str | None = None) -> dict[str, Any]:
    from curvrl.agents.files.archive import report_as_damaged
    from curvrl.agents.files.documents import read_document

    document = read_document(path, env)
    with report_as_damaged(path):
        return document | {
            "steps": int(document["steps"]),
            "seconds": float(document["seconds"]),
            "best_score": document["best_score"],
        }


def _best_score(folder: Path) -> Any:
    try:
        return _read_checkpoint(folder / BEST)["best_score"] if (folder / BEST).exists() else None
    except UserError as error:
        warnings.warn(f"{error} The run goes on, and will write a new one.", stacklevel=2)
        return None


def _recovery_advice(folder: Path) -> str:
    """Return a sentence that says how to continue a run whose latest checkpoint is missing or damaged."""
    intact_by_step = {}
    for path in folder.glob("*.ckpt"):
        try:
            intact_by_step[_read_checkpoint(path)["steps"]] = path.name
        except UserError:
            continue
    if not intact_by_step:
        return f" The folder has no sound checkpoint. To start over: curvrl train --config {folder / CONFIG}"
    return f" To go on from step {max(intact_by_step):,}, copy {intact_by_step[max(intact_by_step)]} to {LATEST}."
