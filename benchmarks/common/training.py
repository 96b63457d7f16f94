"""The benchmarks' training runs, which are kept in runs/benchmarks/ and resumed where they stopped."""

from record import RUNS

from curvrl.common.files import file_name
from curvrl.common.settings import flat_settings
from curvrl.runs.compare.curves import read_curve
from curvrl.runs.run import training
from curvrl.runs.run.config import TrainConfig
from curvrl.runs.run.folder import CONFIG, Status

#: Settings are tuned on seeds below 30, and reported on these.
SEEDS = (100, 101, 102)
FIVE_SEEDS = (*SEEDS, 103, 104)


def run_folder(study, **settings):
    return RUNS / study / file_name("_".join(f"{value}" for value in flat_settings(settings).values()))


def train(folder, steps, **settings):
    if (folder / CONFIG).exists():
        return training.resume(folder, {"steps": steps})
    return training.start(TrainConfig.parse({"eval_episodes": 20, **settings, "steps": steps}), folder)


def thinned_curve(folder, tag="rollout/ep_rew_mean", points=50):
    """Rows of steps, seconds and value, which end with the last."""
    curve = read_curve(folder, tag)
    rows = list(zip(curve.steps.astype(int).tolist(), curve.seconds.round(1), curve.values.round(2), strict=True))
    return rows[:: -max(len(rows) // points, 1)][::-1]


def summary(study, steps, tag="rollout/ep_rew_mean", eval_episodes=20, **settings):
    folder = run_folder(study, **settings, steps=steps)
    train(folder, steps, eval_episodes=eval_episodes, **settings)
    return finished_summary(folder, tag)


def finished_summary(folder, tag="rollout/ep_rew_mean"):
    status = Status.read(folder)
    if not status.finished:
        raise KeyboardInterrupt
    scores = {name: round(value, 3) for name, value in status.evaluation.items()}
    return {**scores, "seconds": round(status.seconds, 1), "curve": thinned_curve(folder, tag)}
