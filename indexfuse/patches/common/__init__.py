"""What both engines' patches share."""
