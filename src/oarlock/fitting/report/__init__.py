"""A run's report: one HTML page that needs no network.

When training ends, `Reporter` measures the best model and stores its findings in the folder.
`write_page` then draws the page from the folder alone, so it also serves a run that is under way,
and the folder of a plain `Trainer`.
"""

from oarlock.fitting.report._page import write_page
from oarlock.fitting.report._reporter import Reporter

__all__ = ["Reporter", "write_page"]
