"""What a program touches: the session, its bindings and values, and `explain()`."""
