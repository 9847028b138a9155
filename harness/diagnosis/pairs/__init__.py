"""Why two valid outputs differ."""
