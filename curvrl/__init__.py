"""Natural-gradient reinforcement learning with pluggable curvature solvers."""

from pathlib import Path

# A checkout has agents/, envs/ and tasks/ beside this folder, and links to them in it. Git on Windows writes each link
# as a text file, so the three are then looked for where they lie. In an installed wheel they are real subfolders.
if not Path(__file__).with_name("agents").is_dir():
    __path__.append(str(Path(__file__).parents[1]))
