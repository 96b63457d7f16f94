"""Starting a run, and going on with one."""

import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from curvrl.agents.base import Agent
from curvrl.envs import make_vec_env
from curvrl.errors import TrainingError, require
from curvrl.events import discard_after
from curvrl.runs.checkpoint import read_checkpoint
from curvrl.runs.config import PLACEMENT, TrainConfig, make_config
from curvrl.runs.config_file import read_settings, write_settings
from curvrl.runs.folder import BEST, CONFIG, LATEST, Status, locked, require_empty
from curvrl.runs.model import build_agent, resolved, restore_training
from curvrl.runs.recorder import Recorder

Report = Callable[[Status], None]


def start(config: TrainConfig, folder: Path, report: Report = lambda _: None) -> Status:
    """Train into a new folder. The status is not `finished` if a signal stopped the run."""
    require_empty(folder)
    with _new_agent(config) as agent, locked(folder):  # in this order, so that a mistake leaves no folder
        require_empty(folder)
        return _train(agent, config, folder, report)


def resume(folder: Path, changes: Mapping[str, Any], report: Report = lambda _: None) -> Status:
    """Go on from the latest checkpoint. Only the total and the placement can be among `changes`."""
    for name in changes:
        require(name in ("steps", *PLACEMENT), f"A resumed run keeps its {name}. Start a new run to change it.")
    require((folder / CONFIG).exists() or (folder / LATEST).exists(), f"{folder} is not a run folder.")
    with locked(folder):
        if (folder / LATEST).exists():
            checkpoint = read_checkpoint(folder / LATEST)
            config = TrainConfig.parse({**checkpoint["config"], **changes})
        else:
            require(Status.read(folder).steps == 0, f"{folder} has lost its {LATEST}. Its {BEST} can replace it.")
            checkpoint, config = None, make_config({**read_settings(folder / CONFIG), **changes})
        done = checkpoint["steps"] if checkpoint else 0
        status = Status.read(folder)
        if config.steps <= done == status.steps and status.finished:
            return status
        with _new_agent(config) as agent:
            discard_after(folder, done or -1)
            if checkpoint is None:
                return _train(agent, config, folder, report)
            restore_training(agent, checkpoint["agent"], done)
            best = read_checkpoint(folder / BEST)["best_score"] if (folder / BEST).exists() else None
            return _train(agent, config, folder, report, checkpoint["seconds"], best)


@contextmanager
def _new_agent(config: TrainConfig) -> Iterator[Agent]:
    env = make_vec_env(config.env, config.n_envs, config.seed, workers=config.workers, env_kwargs=config.env_options)
    with closing(env):
        yield build_agent(config, env)


def _train(
    agent: Agent, config: TrainConfig, folder: Path, report: Report, seconds: float = 0.0, best: float | None = None
) -> Status:
    config = resolved(config, agent)
    write_settings(folder / CONFIG, config.model_dump(mode="json"))
    with closing(Recorder(agent, config, folder, report, seconds, best)) as recorder, _stopping_on_signals(recorder):
        recorder.save()
        try:
            agent.learn(config.steps - agent.num_timesteps, recorder, reset_num_timesteps=False)
        except TrainingError:
            if not recorder.stopping:  # a signal to the whole process group ends the workers too
                raise
        status = recorder.save() if recorder.stopping else recorder.finish()
    status.write(folder)
    report(status)
    return status


@contextmanager
def _stopping_on_signals(recorder: Recorder) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM stops the run with a checkpoint, and the second at once."""

    def stop(*_: object) -> None:
        if recorder.stopping:
            raise KeyboardInterrupt
        recorder.stopping = True

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
