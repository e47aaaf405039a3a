"""Running the user's functions once on stand-ins for numbers, to learn what they compute."""
