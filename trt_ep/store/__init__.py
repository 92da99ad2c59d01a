"""Everything that is stored: the cache, bundles, compiled files, and the schema of each record."""
