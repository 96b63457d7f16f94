"""The tasks of the docs, so that what is measured is what they show."""

import re
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common.bench import ROOT


class Example(NamedTuple):
    """A class from a page, its source without the training, and the steps that the page trains it for."""

    cls: Any
    source: str
    steps: int | None


def example(name: str, page: str) -> Example:
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)
    block = next(code for code in blocks if re.search(rf"class {name}\b", code))
    source = re.split(r"\n(?:env|model|clone) = ", block)[0].replace("from curvrl.agents import TRPO\n", "")
    names = {"__name__": "__main__", "np": np}
    exec(source, names)
    learn_call = re.search(r"learn\(([\d_]+)\)", block)
    return Example(names[name], source, int(learn_call[1]) if learn_call else None)
