"""Decides what starts where, and why the rest waits. No database, I/O or clock."""

from muster.scheduler.blockers import never_fits
from muster.scheduler.planner import Plan, Start, most_that_could_start, plan

__all__ = ["Plan", "Start", "most_that_could_start", "never_fits", "plan"]
