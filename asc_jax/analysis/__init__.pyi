from . import choice as choice, comparison as comparison, intervals as intervals, records as records
from .choice import choose as choose
from .comparison import compare_runs as compare_runs
from .records import (
    Candidate as Candidate,
    Choice as Choice,
    ComparedSystem as ComparedSystem,
    Comparison as Comparison,
    ConditionMetrics as ConditionMetrics,
    EvaluationResults as EvaluationResults,
    FoldChoice as FoldChoice,
    FoldMetrics as FoldMetrics,
    FoldResults as FoldResults,
    Metrics as Metrics,
    PairedDifference as PairedDifference,
    Results as Results,
    Robustness as Robustness,
    SeedAverages as SeedAverages,
    SeedStatistics as SeedStatistics,
    SubsetMetrics as SubsetMetrics,
)
from .relabelling import relabel_runs as relabel_runs
