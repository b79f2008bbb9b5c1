"""Tasks from the rows of public coding sets: SWE-bench, SWE-smith, R2E-Gym and SWE-rebench."""
