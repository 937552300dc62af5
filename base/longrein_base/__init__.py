"""Errors, storage and array types, for every other package. Private: users import `longrein`."""
