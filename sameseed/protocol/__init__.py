"""Holds only the module path under which messages between replicas are pickled."""
