"""Read file formats as plain trees of dicts, lists, arrays and inert placeholders. Readers know nothing of policies."""
