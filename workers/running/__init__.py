"""Running a scheduled step on the device."""
