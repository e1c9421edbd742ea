"""What the templates that are written directly in TIRx share."""
