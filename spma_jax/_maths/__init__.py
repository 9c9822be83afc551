"""What the public maths modules share. Nothing here is public."""
