"""The types of what fulltilt's functions return, for annotations and `isinstance`."""

from fulltilt.data.inspection import Inspection
from fulltilt.deploy.actor import Actor
from fulltilt.diagnosis.result import Advice, Diagnosis
from fulltilt.evaluation.evaluator import Evaluation
from fulltilt.ope.results import Estimate, Report
from fulltilt.sweeps.ranking import Standing

__all__ = [
    "Actor",
    "Advice",
    "Diagnosis",
    "Estimate",
    "Evaluation",
    "Inspection",
    "Report",
    "Standing",
]
