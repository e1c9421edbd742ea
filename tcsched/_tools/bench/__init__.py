"""`tcsched bench`: the operator benchmark, its saved results, and the forms that it prints them in."""
