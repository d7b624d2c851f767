"""What the families' planners share: targets, requests, plans and the Ascend buffer model."""
