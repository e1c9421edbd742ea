"""`tcsched.load`: a compiled model that stays loaded, on a GPU or in the emulator."""
