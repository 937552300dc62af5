"""File formats as plain trees of dicts, lists, arrays and inert placeholders. They know nothing of policies."""
