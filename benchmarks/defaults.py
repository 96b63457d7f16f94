"""The commit since which the defaults of each part of curvrl hold.

Every result row stores one of these values as `defaults`. A row with any other value is stale: no table shows it, and
its benchmark measures it again. After a change that can move a part's figures, put that change's commit here. The
values are only compared as text, so git's history is not needed.
"""

#: Both learners, with their providers, presets and collection of steps.
AGENTS = "da68dfa"
#: `NaturalGradient`, `SHPScheduler` and their providers.
OPTIMIZER = "1f80e92"
#: The simulation behind `RobotWorlds`.
ROBOTS = "67da8fc"
#: Matrix completion, the climate forecast and the small studies.
TASKS = "2289193"
#: `curvrl compare`, and the reading of event files.
COMPARE = "32d4b1d"
#: For other libraries and fixed policies, which no change to curvrl affects.
PEER = "peer"
