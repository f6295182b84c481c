"""Threads, deadlines, worker processes and executors."""
