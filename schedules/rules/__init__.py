"""Schedules for the functions of a user's program that have none."""
