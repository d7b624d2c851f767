"""Finding sites. Nothing here changes the model: the result is sites, and refusals with reasons."""
