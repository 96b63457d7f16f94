"""Measure a saved policy's raw returns, with its most likely actions."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt

from curvrl.cli.display import stdout_kept_clean
from curvrl.cli.parser import Parser
from curvrl.errors import require
from curvrl.settings import Settings


class _Request(Settings):
    path: Path
    """A run folder, whose latest checkpoint is used, or a checkpoint such as its best.ckpt."""
    episodes: PositiveInt = 10
    """Episodes to play."""
    seed: NonNegativeInt = 0
    """Chooses the episodes. No seed repeats those of training."""
    video: Path | None = None
    """Also film the policy, into an .mp4 or .gif file."""


def run(arguments: Sequence[str]) -> int:
    parser = Parser("curvrl evaluate", __doc__)
    parser.add_settings(_Request, positional="path")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    given = parser.read(arguments)
    as_json = given.pop("json", False)
    request = _Request.parse(given)
    video = request.video
    require(video is None or video.suffix.lower() in (".mp4", ".gif"), "The video's name must end in .mp4 or .gif.")

    with stdout_kept_clean():
        from curvrl.runs.evaluation import evaluate, record_video, saved_agent

        with saved_agent(request.path) as (agent, config):
            result = evaluate(agent, config, request.episodes, request.seed)
            if video:
                record_video(agent, config, request.episodes, request.seed, video)
    print(json.dumps(result) if as_json else summary(result))
    return 0


def summary(result: Mapping[str, float]) -> str:
    text = f"Return over {result['episodes']} episodes: {result['mean_return']:.1f} ± {result['std_return']:.1f}"
    return text + (f", success rate {result['success_rate']:.1%}" if "success_rate" in result else "")
