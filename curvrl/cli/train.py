"""Train an agent. Flags override the config file, which overrides the preset."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from rich.progress import TaskID

from curvrl.cli.display import progress_bar
from curvrl.cli.evaluate import summary
from curvrl.cli.parser import Parser
from curvrl.common.files import file_name, unused_folder
from curvrl.errors import require
from curvrl.runs.run.config import TrainConfig
from curvrl.runs.run.folder import Status
from curvrl.runs.run.given import new_settings


def run(arguments: Sequence[str]) -> int:
    parser = Parser("curvrl train", __doc__)
    parser.add_argument("--out", type=Path, metavar="DIR", help="The run folder. By default, a new one in runs/.")
    parser.add_argument("--config", type=Path, metavar="FILE", help="Settings in YAML, JSON or TOML.")
    parser.add_argument("--resume", type=Path, metavar="DIR", help="Go on with a run, to its total or to --steps.")
    parser.add_settings(TrainConfig)
    given = parser.read(arguments)
    folder, config_file, resume_folder = (given.pop(name, None) for name in ("out", "config", "resume"))
    require(
        not (resume_folder and (folder or config_file)),
        "--resume takes neither --out nor --config: the run keeps its own.",
    )
    if not resume_folder:
        config = TrainConfig.parse(new_settings(config_file, given))
        name = file_name(f"{config.algo}_{config.provider}")
        folder = folder or unused_folder(Path("runs", file_name(config.env), name, f"seed{config.seed}"))

    from curvrl.runs.run import training

    folder = resume_folder or folder
    train = partial(training.resume, folder, given) if resume_folder else partial(training.start, config, folder)
    with ExitStack() as stack:
        bar = progress_bar()
        rows: dict[bool, TaskID] = {}  # by whether the row is that of offline learning

        def report(status: Status) -> None:
            if not bar.tasks:  # start the bar late, so that an early error message is printed without it
                print(f"Training in {folder}. For curves: tensorboard --logdir {folder}", flush=True)
                stack.enter_context(bar)
            is_offline = status.offline is not None
            done, total = status.offline or (status.steps, status.total)
            if is_offline not in rows:
                rows[is_offline] = bar.add_task("", total=total, visible=total > 0)
            bar.update(rows[is_offline], completed=min(done, total), description=_progress_text(status))

        status = train(report)
    if status.offline:
        print(f"Stopped while learning offline, which is not saved. To start it again: curvrl train --resume {folder}")
        return 130
    if not status.finished:
        print(f"Stopped and saved at step {status.steps:,}. To go on: curvrl train --resume {folder}")
        return 130
    print(f"Trained for {status.steps:,} steps in {status.seconds:.0f} s. The policy is in {folder}.")
    if status.evaluation:
        print(summary(status.evaluation))
    return 0


def _progress_text(status: Status) -> str:
    if status.offline:
        return "offline"
    if status.training_return is not None:
        return f"return {status.training_return:.1f}"
    return "starting" if status.reward_per_step is None else f"reward per step {status.reward_per_step:.3g}"
