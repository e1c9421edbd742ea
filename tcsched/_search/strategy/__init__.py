"""The registry of implementations, and the choice among them. No TVM."""
