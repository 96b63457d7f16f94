import re
import runpy
import shlex
from pathlib import Path

import pytest

from curvrl.agents.agent import Agent
from curvrl.cli import main
from curvrl.cli.parser import Parser

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


@pytest.mark.filterwarnings("error::RuntimeWarning")  # a skipped update
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_python_examples_run(page, curvrl, monkeypatch):
    if page == "deploying.md":
        for command in blocks(page, "sh")[0].splitlines():
            curvrl(command.removeprefix("curvrl ").replace("--steps 100000", "--steps 1 --workers 1"))
    learn, names = Agent.learn, {"__name__": "__main__"}
    if page != "providers.md":  # one update shows that the others work
        monkeypatch.setattr(Agent, "learn", lambda self, steps, **more: learn(self, 1, **more))
    exec("\n".join(blocks(page, "python")), names)
    if page == "providers.md":
        assert max(episode["r"] for episode in names["model"].ep_info_buffer) > 150
    if page == "deploying.md":
        exported = names["session"].run(None, {"observation": names["observation"][None]})[0][0]
        assert names["total"] < 0 and exported == pytest.approx(names["action"], abs=1e-5)
    if page == "optimizer.md":
        assert names["loss"] < 0.3 and names["scheduler"].get_last_lr()[0] > 1e-3


def test_every_command_shown_has_valid_flags(monkeypatch):
    class Parsed(Exception):
        pass

    def only_parse(self, arguments, read=Parser.read):
        raise Parsed(read(self, arguments))

    monkeypatch.setattr(Parser, "read", only_parse)
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if re.match(r"curvrl (?!.*\.\.\.)", line)]
    assert commands
    for command in commands:
        with pytest.raises(Parsed):
            main(command)


def test_the_reference_is_that_of_todays_docstrings():
    assert PAGES["api.md"].read_text("utf-8") == runpy.run_path(ROOT / "docs/make_api.py")["page"]()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    links = re.findall(r'(?:\]\(|<img src=")(?!http)([^)#"]+)', PAGES[page].read_text("utf-8"))
    assert [link for link in links if not (PAGES[page].parent / link).exists()] == []
