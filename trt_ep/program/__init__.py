"""A model made runnable: joins what `compile` supplies to the steps of `runtime`."""
