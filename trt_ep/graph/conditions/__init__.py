"""What each operator requires of its operands, traced back to an engine's inputs so that a run can check it."""
