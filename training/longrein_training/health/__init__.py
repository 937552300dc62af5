"""What happens when an environment diverges, blows up or hangs. See docs/health.md."""
