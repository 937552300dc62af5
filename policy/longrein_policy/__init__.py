"""The policy file, its NumPy runtime, importers and exporters. Private: users import `longrein`."""
