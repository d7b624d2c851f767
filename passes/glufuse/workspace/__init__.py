"""Targets, requests, plans and the Ascend buffer model, which the families' planners share."""
