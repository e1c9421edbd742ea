"""What each template accepts, its search space and its defaults. No TVM."""
