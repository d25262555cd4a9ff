"""Batches of randomized plants with their instruments, schedules and cost."""
