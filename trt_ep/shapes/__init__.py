"""Which shapes an engine is built for: the user's profiles, the default ranges, and sample inputs."""
