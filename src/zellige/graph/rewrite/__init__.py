"""Rewriting: the shared driver, the three kinds of rule, and fusion by pattern."""
