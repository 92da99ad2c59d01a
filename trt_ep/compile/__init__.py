"""From a model and options to a layout and engines: joins `graph`, `builder` and `cache`."""
