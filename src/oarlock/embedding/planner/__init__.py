"""Chooses how tables are sharded, and refuses a job that cannot fit."""

from oarlock.embedding.planner._planner import MOST_DEVICES, Planner
from oarlock.embedding.planner._planning import loads, plans
from oarlock.embedding.planner._saving import check_save_fits
from oarlock.embedding.planner._sweep import page_of, text_of

__all__ = ["MOST_DEVICES", "Planner", "check_save_fits", "loads", "page_of", "plans", "text_of"]
