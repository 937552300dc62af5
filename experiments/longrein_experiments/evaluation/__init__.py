"""Evaluates policies on seeded episodes, in parallel, and writes their scores, videos and a page."""
