"""The steps of the pass, and the interface through which they reach the families."""
