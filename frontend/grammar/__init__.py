"""Response formats as checked llguidance grammars."""
