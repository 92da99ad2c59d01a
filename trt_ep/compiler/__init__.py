"""From a model and options to a partitioning and plans, out of the cache where it has them."""
