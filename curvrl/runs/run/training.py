"""Starting a run, and going on with one. What needs torch is imported late, while the workers start."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gymnasium.wrappers import NormalizeObservation

from curvrl import agents
from curvrl.agents.presets import preset
from curvrl.common.events import discard_after
from curvrl.common.exact import differing
from curvrl.envs.making.origins import here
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
    # In this order, so that a mistake leaves no folder.
    with Stopper() as stopper, _first_agent(config) as agent, locked(folder):
        require_empty(folder)
        return _train(agent, config, folder, report, stopper)


def resume(folder: Path, changes: Mapping[str, Any], report: Report = lambda _: None) -> Status:
    """Go on from the latest checkpoint. Of `changes` and edits to its config, only those in `_CHANGEABLE` are taken."""
    from curvrl.agents.saving import upgraded_state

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
                f"{folder} has lost its {LATEST}.{_way_back(folder)}",
            )
            config = TrainConfig.parse(resumed_settings(read_settings(folder / CONFIG), changes, folder))
            with _first_agent(config) as agent:
                discard_after(folder, -1)
                return _train(agent, config, folder, report, stopper)
        try:
            checkpoint = _read_checkpoint(folder / LATEST)
        except UserError as error:
            raise UserError(f"{error}{_way_back(folder) if error.__cause__ else ''}") from None
        saved = {**checkpoint["config"], **_edits(folder, checkpoint["config"])}
        config = TrainConfig.parse(resumed_settings(saved, changes, folder))
        done = checkpoint["steps"]
        if config.steps <= done == status.steps and status.finished:
            return status
        with _new_agent(config) as agent:
            agent.load_state_dict(upgraded_state(checkpoint))
            if agent.replay is not None:
                agent.replay.load(folder)
            discard_after(folder, done or -1)
            return _train(agent, config, folder, report, stopper, checkpoint["seconds"], _best_score(folder))


@contextmanager
def _first_agent(config: TrainConfig) -> Iterator["Agent"]:
    if not config.init_from:
        with _new_agent(config) as agent:
            yield agent
        return
    from curvrl.runs.policy import open_model
    from curvrl.runs.run import transfer

    earlier = open_model(here(config.init_from))[0]
    with _new_agent(transfer.shaped_like(earlier, config)) as agent:
        transfer.hand_over(earlier, agent, keeps_noise=not config.reset_noise)
        yield agent


@contextmanager
def _new_agent(config: TrainConfig) -> Iterator["Agent"]:
    count = config.given().get("n_envs") or preset(config.preset, config.provider, False).get("n_envs", config.n_envs)
    with closing(config.worlds(count, config.seed)) as env:
        from curvrl.agents.support import check_spaces, has_images, policy_name
        from curvrl.common.devices import choose_device

        observations = env.observation_space
        check_spaces(observations, env.action_space)
        if env.env_is_wrapped(NormalizeObservation, [0])[0]:
            problem = "NormalizeObservation's statistics are not saved, so evaluation would see other observations."
            require(
                "NormalizeObservation" not in str(config.wrappers), f"{problem} Leave it out: the policy normalises."
            )
            warnings.warn(f"{problem} Take it out of the environment: the policy normalises.", stacklevel=2)
        device = choose_device(config.device, has_images(observations))
        kind = {"trpo": agents.TRPO, "npg": agents.NPG}[config.algo]
        yield kind(
            policy_name(observations),
            env,
            seed=config.seed,
            device=device,
            planned_steps=config.steps,
            **config.given(),
        )


def _train(
    agent: "Agent",
    config: TrainConfig,
    folder: Path,
    report: Report,
    stopper: Stopper,
    seconds: float = 0.0,
    best: float | None = None,
) -> Status:
    from curvrl.runs.run.recorder import Recorder

    config = config.model_copy(update=dict(agent.recipe))  # spelled out, so that it means the same in later versions
    settings = config.plain()
    if not (folder / CONFIG).exists() or differing(TrainConfig.parse(read_settings(folder / CONFIG)).plain(), settings):
        write_settings(folder / CONFIG, settings)
    with closing(Recorder(agent, config, folder, report, stopper, seconds, best)) as recorder:
        try:
            recorder.save()
            agent.learn(config.steps - agent.num_timesteps, recorder, reset_num_timesteps=False)
            status = recorder.save() if stopper.is_stopping else recorder.finish()
        except (KeyboardInterrupt, TrainingError):
            if not stopper.is_stopping:  # a signal to the whole process group ends the workers too
                raise
            status = recorder.save()
    status.write(folder)
    report(status)
    return status


def _edits(folder: Path, saved: dict[str, Any]) -> dict[str, Any]:
    """What the user has changed in the folder's config since the checkpoint."""
    if not (path := folder / CONFIG).exists():
        return {}
    remedy = "Undo that, or delete the file: the checkpoint holds the settings."
    try:
        listed = read_settings(path)
        before, after = (TrainConfig.parse(own).plain() for own in (saved, {**saved, **listed}))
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


def _read_checkpoint(path: Path) -> dict[str, Any]:
    from curvrl.agents.checkpoint import read_checkpoint

    return read_checkpoint(path)


def _best_score(folder: Path) -> float | None:
    try:
        return _read_checkpoint(folder / BEST)["best_score"] if (folder / BEST).exists() else None
    except UserError as error:
        warnings.warn(f"{error} The run goes on, and will write a new one.", stacklevel=2)
        return None


def _way_back(folder: Path) -> str:
    sound = {}
    for path in folder.glob("*.ckpt"):
        try:
            sound[_read_checkpoint(path)["steps"]] = path.name
        except UserError:
            continue
    if not sound:
        return f" The folder has no sound checkpoint. To start over: curvrl train --config {folder / CONFIG}"
    return f" To go on from step {max(sound):,}, copy {sound[max(sound)]} to {LATEST}."
