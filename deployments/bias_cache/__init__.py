"""The deployment that packs each long bias list once, and its client."""
