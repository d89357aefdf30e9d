"""Builds flights.csv, whose label `late` is an arrival more than 15 minutes behind schedule.

The data is the US Bureau of Transportation Statistics' record of flights from New York in 2013,
from Hadley Wickham's nycflights13 (CC0). Only what is known before departure is kept: the schedule,
the aircraft, and `airport_delay`. That is the mean delay, in minutes, of the flights that left the
same airport in the last full hour before this one was due.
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
flights = flights.append_column("position", [range(len(flights))])

duckdb.sql("""
    WITH scheduled AS (
        SELECT *, make_timestamp(year, month, day, hour, minute, 0) AS due FROM flights
    ), hours AS (
        SELECT origin, date_trunc('hour', due + to_minutes(dep_delay)) + INTERVAL 1 HOUR AS ended,
            round(avg(dep_delay))::INTEGER AS airport_delay
        FROM scheduled GROUP BY ALL
    )
    SELECT (arr_delay > 15)::INTEGER AS late, due::DATE AS date, carrier, flight, tailnum,
        scheduled.origin, dest, hour, sched_dep_time, sched_arr_time, distance, airport_delay
    FROM scheduled
    LEFT JOIN hours ON hours.origin = scheduled.origin AND ended = date_trunc('hour', due)
    WHERE arr_delay IS NOT NULL
    ORDER BY position
""").write_csv(sys.argv[1])
