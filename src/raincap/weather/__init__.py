"""The heavy-rain model: its equation, streaks, depth, camera effects and presets."""
