"""The HTTP and WebSocket app and its Ray Serve deployment. Private: users import `longrein`."""
