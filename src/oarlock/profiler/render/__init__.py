"""Shows an analysed profile: as `text`, a `json_report`, a `page` or a `chrome_trace`.

These modules only lay figures out. `oarlock.profiler.analysis` has worked all of them out.
"""
