"""The one owner of each engine's life: its ranges, what a miss does, and building, loading and publishing it."""
