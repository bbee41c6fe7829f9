"""Types and rules that the frontend and the engine share. Nothing here imports torch or Ray."""
