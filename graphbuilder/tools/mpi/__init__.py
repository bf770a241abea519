"""Starts a command as an MPI job, and joins one."""
