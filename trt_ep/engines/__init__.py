"""Each engine's life: what a miss or a failure does, and building, loading and verifying."""
