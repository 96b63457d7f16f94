"""The `task` command. Each task gets flags from its settings class, a progress bar and an output folder."""

import json
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import get_type_hints

from curvrl.cli.display import progress_bar, stdout_kept_clean, table, wide_console
from curvrl.cli.parser import Parser, choose
from curvrl.common.files import unused_folder
from curvrl.common.tables import write_csv
from curvrl.errors import require

_TASKS = {
    "classify": ("classify:classify", "train an image classifier with any provider"),
    "complete": ("completion.command:complete_file", "fill in the empty cells of your matrix"),
    "climate": ("climate:climate", "complete the thesis's climate matrices, with a back-test"),
    "quadratic": ("studies.quadratic:quadratic", "Newton beside AdaCurv on noisy quadratics"),
    "logistic": ("studies.logistic:logistic", "the optimizers' paths on a logistic regression"),
    "shrinkage": ("studies.shrinkage:shrinkage", "the error of a sampled Fisher matrix, with and without shrinkage"),
    "shp": ("studies.shp:shp", "SHP's top eigenvalue beside finite differences, and its rate beside a fixed one"),
}


def run(arguments: Sequence[str]) -> int:
    name, arguments = choose("curvrl task", "task", {name: text for name, (_, text) in _TASKS.items()}, arguments)
    task = pkgutil.resolve_name(f"curvrl.tasks.{_TASKS[name][0]}")
    settings_class = get_type_hints(task)["settings"]
    parser = Parser(f"curvrl task {name}", settings_class.__doc__)
    parser.add_settings(settings_class, positional="file")
    parser.add_argument(
        "--log-dir" if "out" in settings_class.model_fields else "--out",
        dest="folder",
        type=Path,
        metavar="DIR",
        help="The folder for the table, the plots and TensorBoard's events. By default, a new one in runs/tasks/.",
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    given = parser.read(arguments)
    as_json = given.pop("json", False)
    folder = given.pop("folder", None) or unused_folder(Path("runs/tasks", name))
    require(not folder.is_file() and not any(folder.glob("*")), f"{folder} is in use. Choose another folder.")
    settings = settings_class.parse(given)

    with stdout_kept_clean(), ExitStack() as stack:
        bar = progress_bar()

        def progress(done: int, total: int) -> None:
            if not bar.tasks:  # start the bar late, so that an early error message is printed without it
                stack.enter_context(bar).add_task(name)
            bar.update(bar.task_ids[0], completed=done, total=total)

        report = task(settings, folder, progress)
    is_taken = (folder / "table.csv").exists()  # the user's --out may have written a file of this name
    write_csv(folder / ("summary.csv" if is_taken else "table.csv"), [report.header, *report.rows])
    if as_json:
        rows = [dict(zip(report.header, row, strict=True)) for row in report.rows]
        print(json.dumps(report.summary or {"results": rows}))
    else:
        wide_console().print(table(report.header, report.rows))
    notes = [*report.notes, f"The table, the plots and the events are in {folder}."]
    print(*notes, sep="\n", file=sys.stderr if as_json else sys.stdout)
    return 0
