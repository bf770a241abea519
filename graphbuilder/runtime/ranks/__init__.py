"""Joins the ranks of a job, as threads of one process or as processes under MPI."""
