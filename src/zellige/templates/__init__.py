"""The matrix product and attention, with their schedules, for both the library and graphs."""
