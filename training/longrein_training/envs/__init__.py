"""One interface to many environments, and a folder for each kind of environment behind it."""
