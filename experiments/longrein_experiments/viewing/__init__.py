"""Shows a policy live in a browser, for `longrein view`. Only `page.py` needs the view extra."""
