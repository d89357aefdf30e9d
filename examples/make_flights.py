"""Builds flights.csv, whose label `late` is an arrival more than 15 minutes behind schedule.

The data is the US Bureau of Transportation Statistics' record of flights from New York in 2013,
from Hadley Wickham's nycflights13 (CC0). Only what is known before departure is kept.
"""

import sys
import zipfile
from importlib import metadata

import duckdb
import pyarrow.csv

# Importing the package would need pkg_resources and pandas, so its file is read directly.
archive = metadata.distribution("nycflights13").locate_file("nycflights13/data/flights.csv.zip")
with zipfile.ZipFile(archive) as zipped, zipped.open("flights.csv") as file:
    flights = pyarrow.csv.read_csv(file)

duckdb.from_arrow(flights).filter("arr_delay IS NOT NULL").select("""
    (arr_delay > 15)::INTEGER AS late, make_date(year, month, day) AS date, carrier, flight,
    tailnum, origin, dest, hour, sched_dep_time, sched_arr_time, distance
""").write_csv(sys.argv[1])
