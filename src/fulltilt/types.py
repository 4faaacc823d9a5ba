"""The types of what fulltilt's functions return or pass on, for annotations and `isinstance`.

`Advice`, `Report` and `Standing` are other names for `Recommendation`, `OPEResult` and `RankEntry`.
"""

from fulltilt.checking.result import Check
from fulltilt.data.inspection import Inspection
from fulltilt.deploy.actor import Actor
from fulltilt.diagnosis.result import Diagnosis, Equivalent, Race, Recommendation
from fulltilt.envs.control import TrainingEnvs
from fulltilt.evaluation.evaluator import Evaluation
from fulltilt.ope.results import Estimate, Report
from fulltilt.profiling.hot_lines import HotLine
from fulltilt.sweeps.ranking import RankEntry

Advice = Recommendation
OPEResult = Report
Standing = RankEntry

__all__ = [
    "Actor",
    "Advice",
    "Check",
    "Diagnosis",
    "Equivalent",
    "Estimate",
    "Evaluation",
    "HotLine",
    "Inspection",
    "OPEResult",
    "Race",
    "RankEntry",
    "Recommendation",
    "Report",
    "Standing",
    "TrainingEnvs",
]
