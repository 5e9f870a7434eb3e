"""Running a pipeline under a clock, and the dense baseline that it is compared with."""
