"""`longrein view`: a policy live in a browser. Only `page.py` needs the view extra."""
