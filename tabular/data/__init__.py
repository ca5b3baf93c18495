"""From files to typed rows, and back."""
