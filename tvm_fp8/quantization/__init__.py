"""Turns a recipe into a plan for each layer of a model. It needs neither torch nor Relax."""
