"""Chooses how tables are sharded, and refuses a job that cannot fit."""
