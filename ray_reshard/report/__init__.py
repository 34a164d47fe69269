"""What a plan will do, for people: as text, and as a page."""
