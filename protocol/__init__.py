"""What clients say and get. Nothing here imports torch or Ray."""
