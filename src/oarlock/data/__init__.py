"""Reads tables from files and turns their values into ids."""
