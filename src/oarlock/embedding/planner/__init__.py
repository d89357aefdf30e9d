"""Chooses how tables are sharded, estimates a step, and refuses a job that cannot fit.

A plan is made in stages: `_workload` says what a step asks of each table, `_stack_cost` prices one
way of sharding them, `_search` finds the best ways, and `_advice` looks for remedies if none fits.
`Planner` runs the stages, and `_report` shows several plans side by side.
"""

from oarlock.embedding.planner._memory_checks import check_fits, check_save_fits
from oarlock.embedding.planner._planner import MOST_DEVICES, Planner
from oarlock.embedding.planner._planning import choose_shardings, plans
from oarlock.embedding.planner._report import page_of, text_of
from oarlock.embedding.planner._workload import loads

__all__ = [
    "MOST_DEVICES",
    "Planner",
    "check_fits",
    "check_save_fits",
    "choose_shardings",
    "loads",
    "page_of",
    "plans",
    "text_of",
]
