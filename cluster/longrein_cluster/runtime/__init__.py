"""Starts or joins a Ray cluster, and asks it about its nodes."""
