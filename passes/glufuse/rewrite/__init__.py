"""Turning sites into nodes, and back. Only this package changes a graph."""
