"""Comparing two models: their results for `verify`, and their speed for `bench`."""
